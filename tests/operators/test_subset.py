import hashlib
import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import RED, encode, flat, keys, run, save

import streamshards as ss

pytestmark = pytest.mark.usefixtures("own_cache")
KEYS = [f"{n:09d}" for n in range(30)]
UIDS = [hashlib.md5(key.encode()).hexdigest() for key in KEYS]
KEPT = [25, 3, 17, 4]
EXPECTED = [KEYS[n] for n in sorted(KEPT)]


@pytest.fixture
def shards(tmp_path):
    """Only the kept samples have a sound picture."""
    members = [
        [
            (f"{key}.jpg", encode(flat(RED)) if n in KEPT else b"broken"),
            (f"{key}.json", json.dumps({"uid": UIDS[n]}).encode()),
        ]
        for n, key in enumerate(KEYS)
    ]
    parts = members[:20], members[20:]
    return ss.shards(
        [
            save(tmp_path / f"{n}.tar", [member for pair in part for member in pair])
            for n, part in enumerate(parts)
        ]
    )


def datacomp(uids, dtype="u8,u8"):
    return np.array([(int(uid[:16], 16), int(uid[16:], 16)) for uid in uids], dtype)


@pytest.mark.parametrize("make", [list, set, iter, np.array, dict.fromkeys])
def test_a_collection_keeps_or_excludes_and_nothing_dropped_is_decoded(shards, make):
    assert keys(run(shards.decode_image(8).subset(make(EXPECTED)))) == EXPECTED
    with shards.subset(make(EXPECTED), exclude=True).loader() as loader:
        assert keys(loader) == [key for key in KEYS if key not in EXPECTED]
        assert loader.stats()["filtered"] == 4


def test_numbers_match_keys_with_leading_zeros(shards, tmp_path):
    np.save(tmp_path / "ids.npy", KEPT)
    assert keys(run(shards.subset(KEPT))) == keys(run(shards.subset(tmp_path / "ids.npy")))
    assert keys(run(shards.subset(KEPT))) == EXPECTED


@pytest.mark.parametrize("dtype", ["u8,u8", ">u8,>u8"])
@pytest.mark.parametrize("order", [sorted, list])
def test_datacomps_file_is_mapped_and_sorted_at_most_once(
    shards, tmp_path, own_cache, order, dtype
):
    path = tmp_path / "uids.npy"
    near = [uid[:16] + "0" * 16 for uid in UIDS] + ["f" * 32, "0" * 32]
    np.save(path, datacomp(order([UIDS[n] for n in KEPT] + near), dtype))
    pipeline = pickle.loads(pickle.dumps(shards.subset(path, field="uid")))
    stamps = []
    for _ in range(2):
        assert keys(run(pipeline)) == EXPECTED
        stamps.append(
            [each.stat().st_mtime_ns for each in own_cache.rglob("?" * 32 + "/" + "?" * 32)]
        )
    assert stamps[0] == stamps[1] and len(stamps[0]) == (order is list or dtype != "u8,u8")
    np.save(path, datacomp([UIDS[9], UIDS[1]], dtype))
    assert keys(run(pipeline)) == [KEYS[1], KEYS[9]]
    assert keys(run(shards.subset(np.load(path), field="uid"))) == [KEYS[1], KEYS[9]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ids.txt", "{0}\n{1}\n{2}\n{3}"),
        ("ids.txt", '\ufeffUID\r\n "{0}",\r\n\r\n# best\r\n{1} \r\n{2};\r\n{3}\r\n'),
        ("ids.csv", "{0}\n{1}\n{2}\n{3}\n"),
        ("ids.csv", "score;Uid\n1;{0}\n2;{1}\n;\n3;{2}\n4;{3}\n"),
        ("ids.txt", "uid\tnote\n{0}\ta, b\n{1}\t\n{2}\tc\n{3}\td\n"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_lists_as_people_save_them(shards, tmp_path, name, text, encoding):
    content = text.format(*[UIDS[n].upper() for n in KEPT]).encode(encoding)
    assert keys(run(shards.subset(save(tmp_path / name, content), field="uid"))) == EXPECTED


def test_a_parquet_column_local_or_remote(shards, tmp_path, server):
    table = {"key": [*EXPECTED, None], "uid": [UIDS[0]] * 5}
    pq.write_table(pa.table(table), path := tmp_path / "ids.parquet")
    for ids in (path, server.add("ids.parquet", path.read_bytes())):
        assert keys(run(shards.subset(ids))) == EXPECTED
        assert keys(run(shards.subset(ids, field="uid"))) == KEYS[:1]
    with pytest.raises(ss.ConfigError, match=r"ids.parquet: it has no column 'url', only 'key'"):
        run(shards.subset(path, field="url"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.parquet", b"PAR1 cut", "cut or damaged"),
        ("a.npy", b"\x93NUMPY\x01", "a.npy"),
        ("a.txt", b"", "empty"),
        ("a.txt", b"\n\n", "has no id"),
        ("a.txt", b"a\t1\nb\t2\n", "line 1 has several columns"),
        ("a.csv", b"name,score\nb,2\n", "none is named"),
        ("a.csv", b"key\n1.23457E+11\n", "rounded"),
        ("a.txt", b"caf\xe9\n", "utf-8"),
    ],
)
def test_a_list_that_cannot_be_read_names_itself_and_the_cause(
    shards, tmp_path, name, content, cause
):
    with pytest.raises(ss.ConfigError, match=cause) as refusal:
        run(shards.subset(save(tmp_path / name, content)), on_error="skip")
    assert name in str(refusal.value)


def test_if_nothing_matches_the_error_shows_an_id_from_each_side(shards):
    both = f"'{KEYS[-1]}', and one of the ids is '{UIDS[0]}'"
    for options in ({}, {"epoch_samples": 9}, {"rank": 1, "world_size": 2}):
        with pytest.raises(ss.ConfigError, match=both):
            run(shards.subset(UIDS), **options)
    with pytest.warns(UserWarning, match=both):
        assert len(run(shards.subset(UIDS, exclude=True))) == 30
    with pytest.warns(UserWarning, match="none of 10 samples"):
        assert not run(shards.subset(KEYS[:1]), rank=1, world_size=2)
    with pytest.warns(UserWarning, match="none of 10 samples"):
        assert not run(shards.subset(["7", KEYS[0]]), rank=1, world_size=2)


def test_a_sample_without_the_field_is_bad(shards):
    with pytest.raises(ss.SampleError, match=r"no value for 'url'.*JSON has \['uid'\]"):
        run(shards.subset(["a"], field="url"))


def test_it_resumes_on_any_world_size_and_a_cache_may_follow(shards, tmp_path):
    pipeline = shards.subset(KEYS[::2]).shuffle(5).reshuffle(3).batch(2)
    ss.testing.check_resume(pipeline, workers=0)
    for ids in (EXPECTED, EXPECTED[:2]):
        cached = shards.subset(ids).decode_image(8).cache(Path(tmp_path, "lmdb"))
        assert keys(run(cached)) == ids


@pytest.mark.parametrize("text", ["3 # why\n000000004\n17\n25", ",key\n0,3\n1,4\n2,17\n3,25"])
def test_comments_an_index_column_and_zeros_that_a_spreadsheet_dropped(shards, tmp_path, text):
    assert keys(run(shards.subset(save(tmp_path / "ids.txt", text.encode())))) == EXPECTED
