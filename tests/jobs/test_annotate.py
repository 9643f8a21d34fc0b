import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pyarrow.dataset
import pytest
import torch
from helpers import (
    ROOT,
    all_keys,
    encode,
    flat,
    job_status,
    make_shards,
    pair,
    resources,
    rows_in,
    run,
    save,
    wait_until,
)

import streamshards as ss


def annotate(pipeline, fn, out, **options):
    return ss.annotate(pipeline, fn, out, progress=False, **options)


def batches(paths, size=2):
    return ss.shards(paths).decode_image(8).batch(size)


def green(batch):
    return {"green": batch["image"][:, 1].float().mean((1, 2))}


def lengths(batch):
    return {"length": [len(key) for key in batch["__key__"]]}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("format", ["json", "parquet"])
def test_columns_come_back_through_join(paths, out, format):
    def columns(batch):
        count = len(batch["__key__"])
        return {
            **green(batch),
            "vector": np.ones((count, 2), np.float32),
            "mixed": [key if key.endswith("1") else {"n": 2**70} for key in batch["__key__"]],
            "unknown": [float("nan")] * count,
            "rare": ["yes" if key == "2-3" else ... for key in batch["__key__"]],
        }

    summary = annotate(batches(paths), columns, out, format=format)
    assert (summary.done, summary.rows, job_status(out)["captions"]) == (4, 17, 17)
    assert sorted(path.name for path in out.glob("[!.]*")) == [f"{n}.{format}" for n in range(4)]
    for sample in ss.shards(paths).join(out):
        key = sample["__key__"]
        assert sample["green"] == pytest.approx(9 * int(key[2]), abs=2)
        assert (sample["vector"], sample["unknown"]) == ([1, 1], None)
        assert sample["mixed"] == (key if key.endswith("1") else {"n": 2**70})
        assert ("rare" in sample) == (key == "2-3")
    assert annotate(batches(paths, 5), columns, out, format=format).already_done == 4


def test_the_tables_of_a_folder_are_one_dataset(paths, out):
    def captioner(images, texts):
        return ["" if text == "3-1" else f"a picture of plain {text} colour" for text in texts]

    ss.caption(paths, out, model=captioner, format="parquet", progress=False)
    table = pyarrow.dataset.dataset(out).to_table()
    assert table["__key__"].to_pylist() == all_keys([5, 0, 9, 3])
    assert table["caption_flags"].to_pylist()[-3:] == [None, ["empty"], None]
    save(out / "0.parquet", b"PAR1")
    assert "0.parquet is damaged" in job_status(out)["unsound"]["0"]
    with pytest.raises(ss.SampleError, match="0.parquet cannot be joined"):
        run(ss.shards(paths).join(out))


def test_another_format_replaces_the_files_of_the_first(paths, out):
    annotate(batches(paths), green, out)
    with pytest.raises(ss.ConfigError, match="output_format was None, now 'parquet'"):
        annotate(batches(paths), green, out, format="parquet")
    annotate(batches(paths), green, out, format="parquet", overwrite=True)
    assert {path.suffix for path in out.glob("[!.]*")} == {".parquet"}
    assert not (out / ".streamshards/kept").exists()


def test_an_exception_as_a_value_skips_and_a_raised_one_stops(paths, out):
    def picky(batch):
        if "2-6" in batch["__key__"] and not mended:
            raise KeyError("a bug")
        seen.extend(batch["__key__"])
        return {"n": [ValueError("odd") if key == "0-1" else 1 for key in batch["__key__"]]}

    seen, mended = [], False
    with pytest.raises(KeyError, match="a bug"):
        annotate(batches(paths), picky, out)
    mended = True
    annotate(batches(paths), picky, out)
    assert seen == all_keys([5, 0, 9, 3])
    assert job_status(out)["skipped"] == {"annotate: ValueError: odd": 1}
    assert len(rows_in(out)) == 16


def test_a_sample_that_runs_out_of_memory_alone_is_skipped(paths, out):
    def hungry(batch):
        if "2-4" in batch["__key__"]:
            torch.empty(1 << 60, dtype=torch.uint8)
        return green(batch)

    assert annotate(batches(paths, 8), hungry, out).skipped == 1
    assert rows_in(out)["2-5"]["green"] == pytest.approx(45, abs=2)
    assert job_status(out)["skipped"] == {"model: it runs out of memory even alone": 1}


def test_one_slow_call_holds_up_no_other_shard(tmp_path, out):
    paths, before = make_shards(tmp_path / "data", [3] * 12), resources()
    running, most, lock = set(), [], threading.Lock()
    all_busy = threading.Barrier(4)

    def slow(batch):
        (key,) = batch["__key__"]
        with lock:
            running.add(key)
            most.append(len(running))
        if key in ("0-0", "0-1", "0-2", "1-0"):
            all_busy.wait(60)
        if key == "0-0":
            wait_until(lambda: len(list(out.glob("*.json"))) == 11)
        running.remove(key)
        return lengths(batch)

    assert annotate(batches(paths, 1), slow, out, concurrency=4).done == 12
    assert max(most) == 4
    assert list(json.loads((out / "0.json").read_text())) == ["0-0", "0-1", "0-2"]
    wait_until(lambda: resources()[0] == before[0])


def test_load_runs_once_and_only_if_there_is_work(paths, out):
    class Model:
        loads = 0

        def load(self):
            self.loads += 1

        def __call__(self, batch):
            return {"draw": torch.rand(len(batch["__key__"]))}

    annotate(batches(paths), model := Model(), out)
    annotate(batches(paths), model, out)
    assert model.loads == 1
    for rank in (1, 0):
        annotate(batches(paths), model, out / "../split", rank=rank, world_size=2)
    assert rows_in(out) == rows_in(out.parent / "split")
    assert len({row["draw"] for row in rows_in(out).values()}) == 17


def test_another_function_stage_or_setting_is_refused(paths, out, tmp_path):
    annotate(batches(paths), green, out)
    with pytest.raises(ss.ConfigError, match="model was 'green', now 'lengths'"):
        annotate(batches(paths), lengths, out)
    with pytest.raises(ss.ConfigError, match="size=8.*size=16"):
        annotate(ss.shards(paths).decode_image(16).batch(2), green, out)
    annotate(batches(paths), green, tmp_path / "own", settings={"version": 1})
    with pytest.raises(ss.ConfigError, match="version was 1, now 2"):
        annotate(batches(paths), green, tmp_path / "own", settings={"version": 2})


@pytest.mark.parametrize(
    ("change", "fn", "words"),
    [
        (lambda p: p, lengths, r"end the pipeline with .batch"),
        (lambda p: p.shuffle(5).batch(2), lengths, "cannot have shuffle"),
        (lambda p: p.take(5).batch(2), lengths, "limit="),
        (lambda p: ss.mix([p, p]).batch(2), lengths, "must start at ss.shards"),
        (lambda p: p.to_tuple("json").batch(2), lengths, "list of __key__"),
        (lambda p: p.map(lambda s: s | {"__key__": "x"}).batch(2), lengths, "under another key"),
        (lambda p: p.batch(2), lambda batch: [1, 2], "dict of columns"),
        (lambda p: p.batch(2), lambda batch: {"n": [1]}, "each of the batch's 2 samples"),
        (lambda p: p.batch(2), lambda batch: {"n": "ab"}, "each of the batch's 2 samples"),
        (lambda p: p.batch(2), lambda batch: {"n": batch["jpeg"]}, "'n' holds a bytes"),
    ],
)
def test_wrong_use_is_named_and_finishes_nothing(paths, out, change, fn, words):
    with pytest.raises(ss.ConfigError, match=words):
        annotate(change(ss.shards(paths)), fn, out)
    assert not list(out.glob("*.json"))


def test_filters_and_lists_of_samples(paths, out):
    pipeline = ss.shards(paths).alt_text().filter(lambda sample: sample["text"].endswith("1"))
    annotate(pipeline.batch(2, collate=list), lambda b: {"t": [s["text"] for s in b]}, out)
    assert rows_in(out) == {key: {"t": key} for key in ("0-1", "2-1", "3-1")}


def test_a_function_that_fails_on_everything_records_nothing(tmp_path, out):
    paths = make_shards(tmp_path / "data", [100, 100, 100])
    pipeline = ss.shards(paths).batch(10)
    with pytest.raises(ss.StreamShardsError, match="first 260 samples all failed.*no GPU"):
        annotate(pipeline, lambda batch: {"n": [OSError("no GPU")] * 10}, out, settings={})
    assert (job_status(out)["done"], job_status(out)["begun"]) == (0, 0)
    assert annotate(pipeline, lengths, out, settings={}).rows == 300


def test_limit_tries_some_and_writes_nothing(paths, out):
    summary = annotate(batches(paths, 4), lengths, out, limit=6)
    assert [(row["__key__"], row["length"]) for row in summary.tried] == [
        (key, 3) for key in all_keys([5, 0, 1])
    ]
    assert not out.exists()


def test_a_stopped_redo_leaves_the_output_and_goes_on(paths, out):
    def counting(batch):
        if len(seen) == stop_after:
            raise KeyboardInterrupt
        seen.extend(batch["__key__"])
        return {"n": [row["n"] + 1 if row else 0 for row in batch["__before__"]]}

    def job(most):
        return annotate(batches(paths[2], 1), counting, out, redo=lambda row: row["n"] < most)

    seen, stop_after = [], 13
    job(0)
    with pytest.raises(KeyboardInterrupt):
        job(1)
    assert {row["n"] for row in rows_in(out).values()} == {0} and job_status(out)["done"] == 1
    stop_after = None
    job(1)
    assert {row["n"] for row in rows_in(out).values()} == {1} and len(seen) == 18
    assert job(1).already_done == 1 and not job_status(out)["edited"]


def test_overwrite_keeps_a_copy_of_an_edited_file(paths, out, caplog):
    annotate(batches(paths), green, out)
    edits = b'{"0-0": {"green": "mine"}}', b'{"2-0": {"green": "no closing brace"}'
    save(out / "0.json", edits[0])
    save(out / "2.json", edits[1])
    annotate(batches(paths), lengths, out, overwrite=True)
    copies = sorted((out / ".streamshards/kept").iterdir())
    assert tuple(map(Path.read_bytes, copies)) == edits
    assert all(f"A copy is {copy}" in caplog.text for copy in copies)
    assert rows_in(out)["0-0"] == {"length": 3}


class Lines(ss.Source):
    def __init__(self, paths):
        self.paths = paths

    def parts(self):
        return self.paths

    def read(self, part, start):
        for line in Path(part).read_text().splitlines()[start:]:
            yield {"__key__": line.split()[0], "text": line}


def test_a_users_source_has_an_output_for_each_part(tmp_path, out):
    paths = [
        save(tmp_path / f"{n}/x.txt", f"a{n} one\nb{n} three\na{n} again".encode()) for n in "01"
    ]
    source = ss.source(Lines(paths))

    def job():
        return annotate(source.batch(2), lambda b: {"n": list(map(len, b["text"]))}, out)

    assert (job().skipped, job().already_done) == (2, 2)
    assert [sample["n"] for sample in source.join(out)] == [6, 8, 6] * 2
    assert sorted(path.parent.name for path in out.glob("*/x.txt.json")) == ["0", "1"]
    save(tmp_path / "0/x.txt", b"a0 changed")
    with pytest.raises(ss.ConfigError, match="has changed"):
        job()


def test_status_gives_the_pace_of_each_rank(paths, out, monkeypatch, cli):
    monkeypatch.setattr("streamshards.jobs.folder.progress._SECONDS_BETWEEN_NOTES", 0)
    monkeypatch.setattr("streamshards.jobs.engine.worker.FLUSH_SECONDS", 0.01)
    found = []

    def watched(batch):
        if "2-4" in batch["__key__"]:
            wait_until(lambda: job_status(out)["ranks"][0]["samples"] == 9)
            found.extend([job_status(out), cli("status", out)])
        return lengths(batch)

    annotate(batches(paths), watched, out, rank=1, world_size=2)
    annotate(batches(paths), watched, out, rank=0, world_size=2)
    during, text = found
    assert [(r["state"], r["samples"]) for r in during["ranks"]] == [
        ("working", 9),
        ("finished", 3),
    ]
    assert during["samples_a_second"] > 0 and during["seconds_left"] > 0
    assert "samples a second" in text and " left" in text and text.count("last result") == 2
    assert job_status(out)["seconds_left"] is None
    note = out / ".streamshards/ranks/0"
    note.write_text(json.dumps(during["ranks"][0] | {"noted": 0}))
    assert job_status(out)["ranks"][0]["state"] == "silent"


def test_a_stored_folder_of_tables_with_a_journal_of_rows_goes_on(out):
    shutil.copytree(ROOT / "tests/golden/annotations-v1", out)
    shards, seen = ss.shards(ROOT / "tests/golden/shards"), []

    def later(batch):
        seen.extend(batch["__key__"])
        return {"n": [0] * len(batch["__key__"])}

    annotate(shards.batch(1), later, out, format="parquet", settings={"version": 1})
    samples = run(shards.join(out, missing="drop"))
    assert [(s["n"], s.get("n_flags")) for s in samples] == [
        (1, None),
        (2, ["even"]),
        (3, None),
        (0, None),
    ]
    assert seen == ["1-2"] and job_status(out)["skipped"] == {"annotate: ValueError: no": 1}


@pytest.mark.parametrize("format", ["json", "parquet"])
def test_retry_skipped_does_those_samples_again_and_nothing_else(tmp_path, out, format):
    def picky(batch):
        seen.extend(batch["__key__"])
        return {"n": [OSError("busy") if key in busy else 1 for key in batch["__key__"]]}

    def job(**options):
        seen.clear()
        return annotate(batches(paths), picky, out, format=format, **options)

    paths, seen = make_shards(tmp_path / "data", [3, 300, 3], bad={"0-2"}), []
    busy = {"0-1", *all_keys([0, 300])}
    assert job().skipped == 302 and job().already_done == 3
    busy -= {"0-1", "1-299"}
    summary = job(retry_skipped=True)
    assert (summary.done, summary.skipped, seen) == (2, 300, ["0-1", *all_keys([0, 300])])
    assert len(run(ss.shards(paths).join(out, missing="drop"))) == 6
    assert sum(job_status(out)["skipped"].values()) == 300


def test_retry_skipped_takes_what_a_raised_limit_lets_in(tmp_path, out, cli):
    large = [("b.jpg", encode(flat("red", size=(99, 99))))]
    shard = save(tmp_path / "0.tar", [*pair("a"), *large])
    small = ss.shards(shard, limits=ss.Limits(pixels=5000)).decode_image(8)
    assert annotate(small.batch(2), green, out).skipped == ss.export(small, "tars").skipped == 1
    assert annotate(batches(shard), green, out, retry_skipped=True).rows == 2
    assert ss.export(small, "tars", retry_skipped=True).done == 1
    assert "0 samples skipped" in cli("export", shard, "--out", "new", "--retry-skipped")
