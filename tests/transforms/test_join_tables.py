import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import RED, encode, flat, keys, run, save

import streamshards as ss

KEYS = ["007", "008", "009"]
ROWS = [
    {"key": "009", "caption": "nine", "caption_flags": ["cut"], "score": 0.5},
    {"key": "007", "caption": "seven", "caption_flags": None, "score": 0.25},
]


@pytest.fixture
def shards(tmp_path):
    """The sample that has no row has a member twice, and no sound picture."""
    members = [(f"{key}.jpg", encode(flat(RED))) for key in KEYS]
    members[1:2] = [("008.jpg", b"broken")] * 2
    return ss.shards(save(tmp_path / "data/0.tar", members))


def side(tmp_path, kind, rows):
    path = tmp_path / f"side/0.{kind.removesuffix('-list')}"
    if kind == "parquet":
        path.parent.mkdir(exist_ok=True)
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif kind == "json":
        by_key = {row["key"]: {x: row[x] for x in row if x != "key"} for row in rows}
        save(path, json.dumps(by_key).encode())
    else:
        text = json.dumps(rows) if kind == "json-list" else "\r\n\n".join(map(json.dumps, rows))
        save(path, text.encode("utf-8-sig"))
    return path.parent


@pytest.mark.parametrize("kind", ["parquet", "json", "jsonl", "json-list"])
@pytest.mark.parametrize("options", [{"workers": 0}, {"processes": 1}])
def test_columns_come_with_their_flags_and_a_dropped_samples_faults_do_not_count(
    shards, tmp_path, kind, options
):
    folder = side(tmp_path, kind, ROWS)
    joined = shards.decode_image(4).join(folder, columns="caption", prefix="new_", missing="drop")
    with joined.loader(**options) as loader:
        seven, nine = loader
        assert (loader.stats()["filtered"], loader.stats()["skipped"]) == (1, 0)
    assert (seven["new_caption"], nine["new_caption_flags"]) == ("seven", ["cut"])
    assert not {"new_score", "new_key", "caption"} & nine.keys()


def test_a_missing_row_is_an_error_or_none(tmp_path):
    shards = ss.shards(save(tmp_path / "0.tar", [(f"{key}.txt", b"") for key in KEYS]))
    folder = side(tmp_path, "parquet", ROWS)
    with pytest.raises(ss.SampleError, match=r"'008'.*0.parquet has no object.*drop"):
        run(shards.join(folder))
    assert [row["score"] for row in run(shards.join(folder, missing="none"))] == [0.25, None, 0.5]
    with pytest.raises(TypeError, match="join"):
        len(ss.samples([1]).join(folder, missing="drop").loader())


def test_another_key_column_may_hold_numbers(shards, tmp_path):
    folder = side(tmp_path, "parquet", [{"n": 7, "a": 1}, {"n": 9, "a": 2}])
    assert keys(run(shards.join(folder, on="n", missing="drop"))) == ["007", "009"]


def test_one_warning_for_an_overwritten_field_unlike_keys_or_a_shard_with_no_file(
    shards, tmp_path, caplog
):
    folder = side(tmp_path, "parquet", ROWS)
    run(shards.join(folder, missing="drop").join(folder, columns="score", missing="drop"))
    assert caplog.text.count("overwrites 'score'") == 1
    side(tmp_path, "parquet", [{"key": "7"}])
    assert not run(shards.join(folder, missing="drop"))
    assert caplog.text.count("keys such as '7', and its shard such as '007'") == 1
    (folder / "0.parquet").unlink()
    assert not run(shards.join(folder, missing="drop"))
    assert caplog.text.count("for this shard") == 1


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "json"])
def test_a_fault_of_the_file_is_named_even_where_missing_rows_are_dropped(shards, tmp_path, kind):
    def fails(cause, **options):
        with pytest.raises(ss.SampleError, match=rf"side/0\.{kind} cannot be joined.*{cause}"):
            run(shards.join(tmp_path / "side", missing="drop", **options))

    path = side(tmp_path, kind, ROWS) / f"0.{kind}"
    fails("no column 'captoin', only .*'caption'", columns=["captoin"])
    path.write_bytes(path.read_bytes()[:-9])
    fails("(no sound Parquet|not valid)")
    side(tmp_path, kind, ROWS * 2)
    if kind == "json":
        path.write_text('{"009": {}, "007": {}, "009": {}}')
    fails("the key '009' is repeated")


def test_remote_side_files_and_resume(shards, tmp_path, bucket):
    import fsspec

    content = (side(tmp_path, "parquet", ROWS) / "0.parquet").read_bytes()
    fsspec.filesystem("s3").pipe(f"{bucket}/side/0.parquet", content)
    joined = shards.shuffle().join(f"{bucket}/side", missing="drop")
    assert sorted(sample["caption"] for sample in run(joined)) == ["nine", "seven"]
    ss.testing.check_resume(joined.reshuffle(2), workers=0)
