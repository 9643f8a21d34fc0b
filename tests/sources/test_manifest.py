import json
import os
import pickle
import tracemalloc

import pytest
from helpers import gzipped, keys, run, save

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
