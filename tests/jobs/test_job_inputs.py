"""Manifests, loose images and pipelines."""

import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import encode, flat, job_status, keys, pair, resumed, rows_in, run, save, stopped

import streamshards as ss


class Noting:
    def __init__(self):
        self.seen = []

    def __call__(self, images, texts):
        self.seen += texts
        return [f"{text} is {image.width} wide" for image, text in zip(images, texts)]


def caption(spec, out, **options):
    """The alt-texts that the model was given."""
    ss.caption(spec, out, model=(model := Noting()), progress=False, **options)
    return sorted(model.seen)


def add(folder, name, width=8, text=None):
    save(folder / name, encode(flat("red", size=(width, 8)), "PNG"))
    save((folder / name).with_suffix(".txt"), (text or name).encode())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr("streamshards.sources.manifest.row_ranges.ROWS_A_PART", 4)
    monkeypatch.setattr("streamshards.sources.image_folder.IMAGES_A_PART", 3)


def test_a_folder_of_images_may_grow_change_and_move(tmp_path, out):
    photos = tmp_path / "photos"
    names = [*(f"{n}.png" for n in range(10)), "v1.2/a.b.PNG", "é 1.jpg"]
    for name in names:
        add(photos, name)
    save(photos / "broken.jpg", b"junk")
    halves = [caption(photos, out, rank=rank, world_size=2) for rank in (0, 1)]
    assert all(halves) and sorted(halves[0] + halves[1]) == sorted(names)
    assert (job_status(out)["shards"], sum(job_status(out)["skipped"].values())) == (4, 1)
    new = [f"00{n}.png" for n in range(20)]
    for name in new:
        add(photos, name)
    add(photos, "3.png", width=9)
    add(photos, "broken.jpg")
    os.remove(photos / "4.png")
    assert caption(photos, out) == sorted([*new, "3.png", "broken.jpg"])
    assert (job_status(out)["shards"], job_status(out)["skipped"]) == (4, {})
    assert rows_in(out)["3.png"] == {"caption": "3.png is 9 wide"} and "4.png" not in rows_in(out)
    moved = shutil.copytree(photos, tmp_path / "copy/photos")
    assert caption(moved, out) == []
    samples = run(ss.source(ss.ImageFolder(moved)).join(out))
    assert len(samples) == 32 and all(s["caption"].startswith(s["__key__"]) for s in samples)


def test_another_folder_of_the_same_name_is_refused(tmp_path, out):
    add(tmp_path / "a/photos", "1.png", text="cat")
    add(tmp_path / "b/photos", "1.png", text="dog")
    caption(tmp_path / "a/photos", out)
    with pytest.raises(ss.ConfigError, match="other work"):
        caption(tmp_path / "b/photos", out)
    assert rows_in(out)["1.png"]["caption"].startswith("cat")


def manifest(tmp_path, count, more=()):
    rows = [{"id": f"k{n}", "file_name": f"{n}.png", "text": f"t{n}"} for n in range(count)]
    for row in rows:
        add(tmp_path, row["file_name"])
    return save(tmp_path / "rows.jsonl", "\n".join(map(json.dumps, [*rows, *more])).encode())


@pytest.mark.parametrize("key", [None, "id"])
def test_a_manifest_is_split_among_ranks_grows_and_joins(tmp_path, out, key):
    path = manifest(tmp_path, 6)
    options = {"key_column": key} if key else {}
    assert caption(path, out, rank=1, world_size=2, **options) == ["t4", "t5"]
    assert len(caption(path, out, **options)) == 4
    assert caption(manifest(tmp_path, 9), out, **options) == ["t6", "t7", "t8"]
    joined = ss.manifest(path, key=key).shuffle().join(out)
    assert sorted(s["caption"] for s in run(joined) if s["caption"][:2] == s["text"]) == [
        f"t{n} is 8 wide" for n in range(9)
    ]


def test_bad_rows_are_skipped_and_named(tmp_path, out, cli):
    rows = [{"id": "k0", "file_name": "1.png"}, {"id": "x", "file_name": "../secret.png"}, []]
    path = manifest(tmp_path, 5, rows)
    flags = "--out", out, "--captioner=programs.captioners:Sampler"
    assert cli("caption", path, *flags, "--key-column=id", "--json")["skipped"] == 3
    said = cli("status", out)
    assert "an earlier row has the key" in said and "leads out of" in said
    cli("preview", path, "--key-column=id", "--captions", out, "--key=k4")
    assert "t4: [" in (tmp_path / "preview.html").read_text()
    other = save(tmp_path / "other.jsonl", b'{"picture": "0.png"}')
    assert "['picture']; name the one" in cli("caption", other, *flags, code=2)
    assert "1 captions" in cli("caption", other, *flags, "--image-column=picture", "--out=second")
    assert "key was 'id', now None" in cli("caption", path, *flags, code=2)
    assert "split cannot be set for a manifest" in cli(
        "caption", path, *flags, "--split=last-dot", code=2
    )


def test_a_pipeline_keeps_its_filter_its_text_and_its_pixels(paths, out):
    pipeline = ss.shards(paths).filter(lambda s: s["__key__"].endswith("1")).decode_image(16)
    pipeline = pipeline.map(lambda sample: sample | {"text": f"my {sample['__key__']}"})
    assert caption(pipeline, out) == ["my 0-1", "my 2-1", "my 3-1"]
    assert rows_in(out)["2-1"] == {"caption": "my 2-1 is 16 wide"}
    with pytest.raises(ss.ConfigError, match="stages was"):
        caption(ss.shards(paths), out)
    with pytest.raises(ss.ConfigError, match="without batch"):
        caption(pipeline.batch(2), out)


def test_status_notices_changed_rows_and_images_but_not_touched_ones(tmp_path, out):
    path = manifest(tmp_path / "rows", 8)
    add(tmp_path / "photos", "a.png")
    for spec, folder in ((path, out), (tmp_path / "photos", tmp_path / "second")):
        caption(spec, folder)
    manifest(tmp_path / "rows", 9)
    add(tmp_path / "photos", "a.png")
    assert (list(job_status(out)["unsound"]), job_status(out)["done"]) == (
        ["rows.jsonl.parts/00002"],
        2,
    )
    assert job_status(tmp_path / "second")["unsound"] == {}
    add(tmp_path / "photos", "a.png", text="another")
    assert "has changed" in job_status(tmp_path / "second")["unsound"]["photos.parts/00000"]


def test_the_rows_that_leave_a_manifest_leave_its_outputs(tmp_path, out):
    path = manifest(tmp_path, 9)
    for _ in range(2):
        caption(path, out, key_column="id")
        ss.export(ss.manifest(path, key="id"), tmp_path / "tars")
        lines = (tmp_path / "rows.jsonl").read_text().splitlines()
        save(tmp_path / "rows.jsonl", "\n".join(lines[5:]).encode())
    assert (
        sorted(rows_in(out)) == keys(run(ss.shards(tmp_path / "tars"))) == ["k5", "k6", "k7", "k8"]
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.jsonl", '{"file_name": "d/a.png", "text": "%s"}\n{"file_name": "gone.png"}'),
        ("d/Metadata.CSV", "File_Name;text\r\n\r\na.PNG;%s\r\ngone.png;x\r\n"),
    ],
)
def test_every_command_reads_a_folders_metadata(tmp_path, out, cli, caplog, name, content):
    photos = tmp_path / "photos"
    save(photos / "d/a.png", encode(flat("red"), "PNG"))
    for text in ("a fern", "a moss"):
        save(photos / name, (content % text).encode())
        assert caption(photos, out) == [text]
        cli("export", photos, "--out", "tars")
        assert [sample["text"] for sample in ss.shards("tars").alt_text()] == [text]
    cli("preview", photos)
    assert "a moss" in (tmp_path / "preview.html").read_text()
    assert "'gone.png' is not there" in caplog.text


def test_metadata_does_not_change_what_a_saved_state_knows_of_a_folder(tmp_path):
    for n in range(9):
        add(tmp_path, f"{n}.png")
    given, state = stopped(ss.source(ss.ImageFolder(tmp_path)).shuffle(3), steps=4)
    save(
        tmp_path / "metadata.csv", b"file_name,n\n" + b"".join(b"%d.png,1\n" % n for n in range(9))
    )
    rest = resumed(ss.source(ss.ImageFolder(tmp_path)).shuffle(3), state)
    assert len({*keys(given), *keys(rest)}) == 9 and all("json" in sample for sample in rest)


def test_ranks_that_cut_a_growing_folder_differently_do_not_both_go_on(tmp_path, out):
    def meanwhile():
        for n in range(6, 24):
            add(tmp_path / "photos", f"{n}.png")
        caption(tmp_path / "photos", out, rank=1, world_size=2)

    for n in range(6):
        add(tmp_path / "photos", f"{n}.png")
    (slow := Noting()).load = meanwhile
    with pytest.raises(ss.ConfigError, match="changed while the job's ranks were starting"):
        ss.caption(tmp_path / "photos", out, model=slow, rank=0, world_size=2, progress=False)
    caption(tmp_path / "photos", out, rank=0, world_size=2)
    assert len(rows_in(out)) == 24


def test_a_parquet_file_is_known_by_its_rows_and_its_failure_is_listed(tmp_path, out):
    ss.export(ss.shards(save(tmp_path / "0.tar", pair("a"))), tmp_path / "t", format="parquet")
    table = (tmp_path / "t/table.parquet").read_bytes()

    def job(*paths):
        rows = ss.parquet(paths).batch(1)
        return ss.annotate(rows, lambda _: {"n": [1]}, out, progress=False)

    job(save(tmp_path / "plain/0.parquet", table))
    moved = save(tmp_path / "data/label=cat/0.parquet", table)
    assert job(moved).already_done == 1
    with pytest.raises(ss.JobError):
        job(moved, save(tmp_path / "data/label=cat/1.parquet", b"junk"))
    assert list(job_status(out)["failed"]) == ["1"]
    pq.write_table(pa.table({"key": ["other"]}), tmp_path / "plain/0.parquet")
    assert "has changed" in job_status(out)["unsound"]["0"]


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
@pytest.mark.parametrize("format", ["tar", "csv"])
def test_a_file_that_gains_a_namesake_still_has_one_output(tmp_path, out, kind, format):
    for days in (1, 2, 2):
        paths = [tmp_path / f"data/day{day}/part.{kind}" for day in range(days)]
        if not paths[-1].exists():
            save(paths[-1], json.dumps(row := {"key": f"k{days}", "text": "x"}).encode())
            kind == "parquet" and pq.write_table(pa.Table.from_pylist([row]), paths[-1])
        data = ss.parquet(paths) if kind == "parquet" else ss.manifest(paths, key="key")
        summary = ss.annotate(data.batch(1), lambda _: {"n": [1]}, out, progress=False)
        ss.export(data, tmp_path / "copy", format=format)
        assert summary.already_done >= days - 1 and len(run(data.join(out))) == days
        for folder in (out, tmp_path / "copy"):
            assert [job_status(folder)[x] for x in ("shards", "done", "captions")] == [days] * 3
    assert sorted(rows_in(out)) == ["k1", "k2"]


def test_metadata_that_cannot_be_read_stops_a_job_before_it_redoes_anything(tmp_path, out):
    save(tmp_path / "photos/a.png", encode(flat("red"), "PNG"))
    save(tmp_path / "photos/metadata.csv", "file_name,text\na.png,café".encode())
    assert caption(tmp_path / "photos", out) == ["café"]
    save(tmp_path / "photos/metadata.csv", "file_name,text\na.png,café noir".encode("cp1252"))
    with pytest.raises(ss.ConfigError, match="metadata.csv.*Mend that file"):
        caption(tmp_path / "photos", out)
    assert rows_in(out)["a.png"]["caption"].startswith("café")
