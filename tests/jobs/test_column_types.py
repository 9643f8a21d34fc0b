import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import run, save

import streamshards as ss

HASHES = {"0": 5, "2": 2**63 + 9, "3": 2**62}


@pytest.fixture
def job(paths, tmp_path):
    def annotate(columns, types=None, **options):
        def fn(batch):
            return columns(batch["__key__"])

        fn.types = types or {}
        options = {"format": "parquet", "progress": False, **options}
        return ss.annotate(ss.shards(paths).batch(2), fn, tmp_path / "out", **options)

    return annotate


def type_of(name, tmp_path):
    first, *others = (pq.read_schema(x).field(name).type for x in tmp_path.glob("out/*.parquet"))
    assert others == [first] * 3
    return first


def joined(paths, tmp_path, **options):
    return ss.shards(paths).join(tmp_path / "out", **options)


@pytest.mark.parametrize("wrap", [np.asarray, list, torch.from_numpy])
def test_hashes_are_unsigned_in_every_file(job, paths, tmp_path, wrap):
    job(lambda keys: {"hash": wrap(np.array([HASHES[key[0]] for key in keys], np.uint64))})
    assert type_of("hash", tmp_path) == pa.uint64()
    assert {s["hash"] for s in joined(paths, tmp_path)} == set(HASHES.values())
    batches = run(joined(paths, tmp_path, arrays=True).batch(5))
    assert {batch["hash"].dtype for batch in batches} == {torch.uint64}
    ss.export(joined(paths, tmp_path), tmp_path / "table", format="parquet")
    assert set(pq.read_table(tmp_path / "table/table.parquet")["hash"].to_pylist()) == {
        *HASHES.values()
    }


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int8, torch.bool])
def test_arrays_and_bytes_outlive_a_stop_with_their_dtype_and_shape(job, paths, tmp_path, dtype):
    def array(key):
        return (torch.arange(6).view(2, 3) / 7 * int(key[2])).to(dtype)

    def columns(keys):
        if keys[0] == stop_at:
            raise KeyboardInterrupt
        return {
            "emb": torch.stack(list(map(array, keys))),
            "ragged": [np.ones(int(key[2]), np.uint16) if key[0] == "0" else None for key in keys],
            "raw": [b"\xff" + key.encode() for key in keys],
        }

    stop_at = "2-8"
    with pytest.raises(KeyboardInterrupt):
        job(columns)
    stop_at = None
    job(columns)
    assert type_of("emb", tmp_path) == pa.list_(pa.list_(pa.array(array("0-0").numpy()[0]).type))
    assert type_of("ragged", tmp_path) == pa.list_(pa.uint16())
    (batch,) = joined(paths, tmp_path, arrays=True, columns=["emb", "raw"]).batch(17)
    assert batch["emb"].dtype == dtype
    assert batch["emb"].equal(torch.stack(list(map(array, batch["__key__"]))))
    assert batch["raw"] == [b"\xff" + key.encode() for key in batch["__key__"]]
    assert all(s["emb"] == array(s["__key__"]).tolist() for s in joined(paths, tmp_path))


@pytest.mark.parametrize(
    ("kind", "value", "stored"),
    [
        (pa.list_(pa.float16(), 2), [0.1, float("nan")], pa.list_(pa.float16(), 2)),
        (list[np.float16], np.array([0.1, 2]), pa.list_(pa.float16())),
        (np.uint64, 2**63, pa.uint64()),
        (torch.bfloat16, 0.5, pa.float32()),
        (float | None, 3, pa.float64()),
        (bytes, b"x", pa.binary()),
        (dict, {"a": 1}, pa.string()),
    ],
)
def test_types_is_obeyed(job, paths, tmp_path, kind, value, stored):
    job(lambda keys: {"x": [None if key == "2-1" else value for key in keys]}, {"x": kind})
    assert type_of("x", tmp_path) == stored
    assert [s["x"] is None for s in joined(paths, tmp_path)].count(True) == 1


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (int, 2**63),
        (int, 1.5),
        (str, 7),
        (np.uint8, -1),
        (np.float16, 1e6),
        (np.float16, [1.0]),
        (pa.list_(pa.float32(), 3), [1.0]),
        ("words", "a"),
        (complex, 1),
    ],
)
def test_types_is_refused_where_it_cannot_be_obeyed(job, tmp_path, kind, value):
    with pytest.raises(ss.ConfigError, match="types.*'x'|'x'.*types says so"):
        job(lambda keys: {"x": [value] * len(keys)}, {"x": kind})
    assert not list(tmp_path.glob("out/*.parquet"))


def test_a_later_rank_keeps_to_the_first_dtype_or_is_refused(job, tmp_path):
    job(lambda keys: {"x": np.ones(len(keys), np.int32)}, rank=0, world_size=2)
    with pytest.raises(ss.ConfigError, match="'x' is int32 in all files"):
        job(lambda keys: {"x": np.full(len(keys), 0.5)})
    with pytest.raises(ss.ConfigError, match="'x' is both int32 and double"):
        job(lambda keys: {"x": [0.5] * len(keys)}, {"x": float})
    job(lambda keys: {"x": np.ones(len(keys), np.int64)})
    assert type_of("x", tmp_path) == pa.int32()


def test_a_folder_of_0_2_0_keeps_its_types(job, tmp_path):
    def columns(keys):
        return {"emb": np.ones((len(keys), 2), np.float16)}

    begun = {"format": 1, "settings": {"version": 1, "output_format": "parquet"}}
    save(tmp_path / "out/.streamshards/job", json.dumps(begun).encode())
    for rank in (0, 1):
        job(columns, {"emb": list[np.float16]}, settings={"version": 1}, rank=rank, world_size=2)
    assert pq.read_schema(tmp_path / "out/3.parquet").field("emb").type == pa.list_(pa.float64())


def test_lists_of_numbers_in_json_become_arrays_too(job, paths, tmp_path):
    job(lambda keys: {"v": [[1.5, 2]] * len(keys), "tags": [["a"]] * len(keys)}, format="json")
    (batch,) = joined(paths, tmp_path, arrays=True).batch(17)
    assert batch["v"].shape == (17, 2) and batch["tags"] == [["a"]] * 17
