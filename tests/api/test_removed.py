"""Each stage's count of the samples that it took away, and subsets of (shard, key) pairs."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import pair, save

import streamshards as ss


@pytest.fixture
def data(tmp_path):
    """Keys start again in each shard, and so do the shards' names in each folder."""
    for name in ("a/00000", "a/00001", "b/00000"):
        save(tmp_path / f"data/{name}.tar", [m for n in range(10) for m in pair(f"{n:03d}")])
    return tmp_path / "data"


def is_even(sample):
    return int(sample["__key__"]) % 2 == 0


def stats_of(pipeline, **options):
    with pipeline.loader(**options) as loader:
        list(loader)
        return loader.stats()


def found(pipeline):
    return [(each["__url__"].split("/data/")[1][:-4], each["__key__"]) for each in pipeline]


@pytest.mark.parametrize("options", [{}, {"workers": 0}, {"processes": 1}, {"lanes": 2}])
def test_each_stage_has_its_own_count(data, tmp_path, options):
    for name in ("a/00000", "a/00001", "b/00000"):
        rows = {f"{n:03d}": {"x": n} for n in range(1, 10)}
        save(tmp_path / f"side/{name}.json", json.dumps(rows).encode())
    pipeline = (
        ss.shards(data)
        .subset(["001", "003"], exclude=True)
        .join(tmp_path / "side", missing="drop")
        .filter(is_even)
        .filter(lambda s: s["x"] != 2)
        .filter(lambda s: s["x"] != 4)
        .filter(lambda s: True, name="nothing")
        .flat_map(lambda s: [s] if s["x"] != 6 else [])
        .filter(lambda s: "b/" not in s["__url__"], name="too small")
        .batch(4)
    )
    stats = stats_of(pipeline, **options)
    assert stats["removed"] == {
        "subset": 6,
        "join": 3,
        "filter(is_even)": 9,
        "filter(<lambda>)": 3,
        "filter(<lambda>) #2": 3,
        "flat_map(<lambda>)": 3,
        "too small": 1,
    }
    assert stats["filtered"] == 28 and json.dumps(stats)
    assert [(x["name"], x["items"]) for x in stats["stages"][:2]] == [("read", 30), ("subset", 30)]


def test_the_parts_of_a_mix_share_a_name_and_a_cache_keeps_it(data, tmp_path):
    parts = [ss.shards(data / x).filter(is_even, name="odd") for x in "ab"]
    assert stats_of(ss.mix(parts))["removed"] == {"odd": 15}
    cached = parts[0].cache(tmp_path / "cache")
    assert stats_of(cached)["removed"] == stats_of(cached)["removed"] == {"odd": 10}


PAIRS = [("a/00001", "002"), ("b/00000", "007")]


@pytest.mark.parametrize(
    "ids",
    [
        PAIRS,
        set(PAIRS),
        [list(each) for each in PAIRS],
        [("a/00001.tar", 2), ("b/00000", 7), ("c/00000", "001")],
        np.array(PAIRS),
        pa.chunked_array([[list(PAIRS[0]), None], [list(PAIRS[1])]]),
        pa.table({"shard": ["a/00001", "b/00000"], "key": ["002", "007"]}),
    ],
    ids=lambda ids: type(ids).__name__,
)
def test_a_pair_names_one_sample(data, ids):
    assert found(ss.shards(data).subset(ids)) == PAIRS
    assert len(found(ss.shards(data).subset(ids, exclude=True))) == 28


def test_pairs_beside_keys_in_files_and_with_fewer_shards(data, tmp_path):
    assert len(found(ss.shards(data).subset([*PAIRS, "000"]))) == 5
    assert len(found(ss.shards(data).subset(pa.chunked_array([["000"], ["001", None]])))) == 6
    assert found(ss.shards(data / "b").subset(PAIRS)) == PAIRS[1:]
    assert found(ss.shards(data).subset([(str(data / "b/00000.tar"), "007")])) == PAIRS[1:]
    pq.write_table(pa.table({"duplicate_of": [*PAIRS, None]}), tmp_path / "ids.parquet")
    assert found(ss.shards(data).subset(tmp_path / "ids.parquet")) == PAIRS


def test_pairs_that_name_no_sample_are_refused(data):
    with pytest.raises(ss.ConfigError, match="none of 30 samples.*'00002, 001'"):
        list(ss.shards(data).subset([("00002", "001")]))
    with pytest.raises(ss.ConfigError, match="a shard's name and a key"):
        list(ss.shards(data).subset([("00000", "")]))


def test_shards_that_are_passed_over_give_a_warning(data, tmp_path):
    with pytest.warns(match="A sample's __key__ is 'b/00000, 009'"):
        assert len(found(ss.shards(data).subset([("00000", "003")], exclude=True))) == 30
    with pytest.warns(match="reads only the keys"):
        ids = save(tmp_path / "ids.csv", b"shard,key\na/00000,003")
        assert len(found(ss.shards(data).subset(ids))) == 3


def test_a_job_warns_of_a_filter_whose_comparison_has_turned(data, tmp_path, caplog):
    ss.export(ss.shards(data).filter(lambda s: s["__key__"] < "005"), tmp_path / "out")
    ss.export(ss.shards(data).filter(lambda s: s["__key__"] >= "005"), tmp_path / "out")
    assert "carries other values" in caplog.text
