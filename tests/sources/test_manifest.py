import json
import os
import pickle
import tracemalloc

import pytest
from helpers import gzipped, keys, resources, run, save

import streamshards as ss

ROWS = [
    {"id": "a", "text": "café"},
    {"id": 2, "text": "x\u2028[y"},
    {"id": "c", "tags": [1, {"k": 2}]},
]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
FORMS = {
    "lines": LINES.encode(),
    "bom": LINES.encode("utf-8-sig"),
    "crlf and blank lines": ("\r\n" + LINES.replace("\n", "\r\n \r\n") + "\r\n\r\n").encode(),
    "cr": LINES.replace("\n", "\r").encode(),
    "utf-16": LINES.encode("utf-16"),
    "array": json.dumps(ROWS).encode(),
    "indented array": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "gzipped lines": gzipped(LINES.encode()),
    "gzipped array": gzipped(json.dumps(ROWS).encode("utf-16")),
}


@pytest.mark.parametrize("form", FORMS)
def test_manifests_as_people_save_them(form, tmp_path):
    path = save(tmp_path / "rows.json", FORMS[form])
    pipeline = pickle.loads(pickle.dumps(ss.manifest(path, key="id")))
    assert list(pipeline) == [{**row, "__key__": str(row["id"]), "__url__": path} for row in ROWS]
    assert len(pipeline.loader()) == 3


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (b'{"id": 1}\n\n{"id": \n{"id": 3}', 3),
        (b'{"id": 2,\n{"id": 1}\n{"id": 3}', 1),
        (b'{"id": 1}\n7\n{"id": 3}', 2),
        (b'{"id": 1}\n{"id": "\xe9"}\n{"id": 3}', 2),
        (b'[\n{"id": 1},\n\n{"no": 2},\n{"id": 3}]', 4),
    ],
)
def test_a_bad_row_gives_its_file_and_line(content, line, tmp_path):
    pipeline = ss.manifest(save(tmp_path / "rows.jsonl", content), key="id")
    with pytest.raises(ss.SampleError, match=f"rows.jsonl.* line {line}: "):
        list(pipeline)
    assert keys(run(pipeline, on_error="skip")) == ["1", "3"]


@pytest.mark.parametrize(
    "content", [b'[{"id": 1},\n{"id": 2}', gzipped(LINES.encode())[:-9]], ids=["array", "gzip"]
)
def test_a_cut_manifest_is_no_short_one(content, tmp_path):
    with pytest.raises(ss.ConfigError, match="rows.json: .*(line 2|cut short)"):
        list(ss.manifest(save(tmp_path / "rows.json", content)))


def manifest_of(tmp_path, *paths, **options):
    rows = "\n".join(json.dumps({"file": path}) for path in paths)
    return ss.manifest(save(tmp_path / "root/rows.jsonl", rows.encode()), files="file", **options)


def test_files_are_loaded_unless_the_row_is_rejected(tmp_path):
    save(tmp_path / "root/d/a", b"A")
    assert [s["file"] for s in manifest_of(tmp_path, "d/a", ["d/a", "d\\a"])] == [
        b"A",
        [b"A", b"A"],
    ]
    pipeline = manifest_of(tmp_path, "absent", None, "d/a")
    kept = pipeline.filter(lambda row: row["__key__"] == "2").filter(
        lambda row: row["file"] == b"A"
    )
    assert keys(run(kept, processes=1)) == ["2"]
    with pytest.raises(ss.SampleError, match="line 1: FileNotFoundError"):
        list(pipeline)


def test_paths_stay_inside_the_root_and_are_never_commands(tmp_path):
    outside = save(tmp_path / "outside", b"secret")
    pipeline = manifest_of(tmp_path, "../outside", outside, "link")
    os.symlink(outside, tmp_path / "root/link")
    for rank in range(3):
        with pytest.raises(ss.SampleError, match="allow_outside"):
            run(pipeline, rank=rank, world_size=3)
    assert len(list(manifest_of(tmp_path, "../outside", "link", allow_outside=True))) == 2
    assert len(list(manifest_of(tmp_path, "outside", root=tmp_path))) == 1
    with pytest.raises(ss.SampleError, match="FileNotFoundError"):
        list(manifest_of(tmp_path, f"pipe:touch {tmp_path}/ran", allow_outside=True))
    assert not (tmp_path / "ran").exists()


def test_several_files_shuffle_completely_in_bounded_memory(tmp_path):
    for part in range(2):
        save(
            tmp_path / f"{part}.jsonl",
            b"".join(b'{"n": %d}\n' % (part * 50_000 + n) for n in range(50_000)),
        )
    pipeline = ss.manifest(f"{tmp_path}/*.jsonl").shuffle(2)
    tracemalloc.start()
    drawn = [row["n"] for row in run(pipeline.take(200), workers=0)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len({n // 10_000 for n in drawn}) == 10
    assert peak < 4 << 20


def test_a_changed_manifest_is_not_resumed(tmp_path):
    pipeline = ss.manifest(save(tmp_path / "rows.jsonl", LINES.encode()))
    state = pipeline.loader().state_dict()
    save(tmp_path / "rows.jsonl", LINES.replace("café", "tea").encode())
    assert next(iter(pipeline))["text"] == "tea"
    with pytest.raises(ss.StateError, match="changed"):
        pipeline.loader().load_state_dict(state)


def test_a_file_of_no_bytes_is_no_empty_manifest(tmp_path):
    with pytest.raises(ss.ConfigError, match="0 bytes"):
        list(ss.manifest(save(tmp_path / "rows.jsonl", b"")))
    assert list(ss.manifest(save(tmp_path / "rows.json", b"[]"))) == []


@pytest.mark.parametrize(
    "keep",
    [lambda row: row.get("file"), lambda row: "file" in row and row["file"] not in (None, "")],
)
def test_a_filter_drops_rows_that_name_no_file(keep, tmp_path):
    save(tmp_path / "a", b"A")
    rows = [{}, {"file": None}, {"file": ""}, {"file": "a"}]
    pipeline = ss.manifest(save(tmp_path / "rows.json", json.dumps(rows).encode()), files="file")
    assert [row["file"] for row in pipeline.filter(keep)] == [b"A"]
    with pytest.raises(ss.SampleError, match="no path"):
        list(pipeline.filter(lambda row: not keep(row)))


def numbered(numbers, form="lines"):
    text = {
        "lines": "".join(f'{{"n": "{n}"}}\n' for n in numbers),
        "array": json.dumps([{"n": str(n)} for n in numbers]),
        "csv": "\n".join(map(str, ["n", *numbers])),
    }
    return gzipped(text["lines"].encode()) if form == "gzip" else text[form].encode()


@pytest.mark.parametrize("form", ["lines", "array", "csv", "gzip"])
def test_a_replaced_manifest_is_read_anew_and_not_resumed(form, tmp_path):
    path = save(tmp_path / "rows", numbered([1, 2, 3], form))
    with ss.manifest(path).loader() as loader:
        states = [loader.state_dict() for _ in loader]
        new, details = save(tmp_path / "new", numbered([4, 5, 6], form)), os.stat(path)
        os.utime(new, ns=(details.st_atime_ns, details.st_mtime_ns))
        os.replace(new, path)
        steps = [(row["n"], loader.state_dict()) for row in loader]
        assert [n for n, _ in steps] == ["4", "5", "6"]
        with pytest.raises(ss.StateError, match="changed"):
            loader.load_state_dict(states[0])
            list(loader)
    with ss.manifest(path).loader() as loader:
        loader.load_state_dict(steps[0][1])
        assert [row["n"] for row in loader] == ["5", "6"]


def test_a_manifest_rewritten_during_a_pass_raises(tmp_path):
    path = save(tmp_path / "rows.jsonl", numbered(range(10_000, 30_000)))
    with ss.manifest(path).loader(on_error="skip-shards", workers=0) as loader:
        next(rows := iter(loader))
        save(tmp_path / "rows.jsonl", numbered(range(30_000, 50_000)))
        with pytest.raises(ss.StreamShardsError, match="changed while it was being read"):
            list(rows)


def test_a_thousand_manifests_take_few_descriptors(tmp_path):
    for n in range(1000):
        save(tmp_path / f"{n}.rows", numbered([n], ("lines", "array", "csv", "gzip")[n % 4]))
    before = resources()[1]
    with ss.manifest(f"{tmp_path}/*.rows").shuffle().loader(workers=0) as loader:
        seen = {int(row["n"]): resources()[1] for row in loader}
    assert sorted(seen) == list(range(1000))
    assert max(seen.values()) - before < 50
