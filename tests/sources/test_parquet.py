import json
import random
from operator import itemgetter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import RED, encode, flat, keys, make_shards, run, save

import streamshards as ss
from streamshards.cli import main
from streamshards.io.tables import batches_of

PICTURE = encode(flat(RED))


def write(path, first, count, **options):
    rows = [
        {"id": f"k{n}", "image": {"bytes": PICTURE, "path": None}, "text": f"text {n}"}
        for n in range(first, first + count)
    ]
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=4, **options)
    return path


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "data/a.parquet", 0, 11)
    write(tmp_path / "data/b.parquet", 11, 3)
    return tmp_path / "data"


def test_rows_are_samples_whose_images_are_ready_to_decode(folder):
    pipeline = ss.parquet(folder, key="id").decode_image(8).alt_text().batch(4)
    assert len(pipeline.loader()) == 4 and len(pipeline.loader(rank=2, world_size=3)) == 1
    batches = run(pipeline)
    assert keys(batches) == [f"k{n}" for n in range(14)]
    assert batches[0]["image"].shape == (4, 3, 8, 8) and batches[0]["text"][3] == "text 3"
    last = {"text": "text 13", "__key__": "2", "__url__": str(folder / "b.parquet")}
    assert run(ss.parquet(folder, columns=["text"]))[-1] == last


def test_it_resumes_at_every_step_on_any_world_size(folder):
    ss.testing.check_resume(ss.parquet(folder).shuffle(4).reshuffle(3).batch(2), workers=0)


def test_only_the_columns_asked_for_cross_the_network(tmp_path, server, quick_retries):
    noise = [random.Random(n).randbytes(100_000) for n in range(20)]
    pq.write_table(pa.table({"big": noise, "n": range(20)}), tmp_path / "a", row_group_size=5)
    url = server.add("a.parquet", (tmp_path / "a").read_bytes())
    assert [row["n"] for row in run(ss.parquet(url, columns="n"))] == list(range(20))
    assert server.sent < 200_000  # of 2 MB
    server.script = [{}, {"status": 503}, {}, {"cut": 10}]
    assert [row["big"] for row in run(ss.parquet(url))] == noise
    server.script = [{}, {}, {}, {}, {"replace": server.files["/a.parquet"] + b" "}]
    with pytest.raises(ss.ShardError, match="changed while"):
        run(ss.parquet(url))
    server.ranges = False
    with pytest.raises(ss.ShardError, match="does not serve ranges"):
        run(ss.parquet(url))


def test_a_damaged_table_or_a_missing_column_names_the_file_and_the_cause(folder):
    with pytest.raises(ss.ShardError, match=r"a.parquet.*no column 'txt', only 'id'"):
        run(ss.parquet(folder, columns=["txt"]))
    whole = write(
        folder / "a.parquet", 0, 11, write_page_checksum=True, compression=None
    ).read_bytes()
    for content in (whole[:-20], whole.replace(b"text 5", b"text X"), b"", b"no table"):
        save(folder / "a.parquet", content)
        with pytest.raises(ss.ShardError, match=r"a.parquet.*(damaged|empty)"):
            run(ss.parquet(folder))
        assert keys(run(ss.parquet(folder, key="id"), on_error="skip-shards"))[-1] == "k13"


def test_a_row_with_no_key_or_no_bytes_is_one_bad_sample(tmp_path):
    images = [{"bytes": None, "path": "a.jpg"}, *[{"bytes": PICTURE, "path": "b.jpg"}] * 2]
    pq.write_table(pa.table({"id": [1, None, 3], "image": images}), tmp_path / "a.parquet")
    with ss.parquet(tmp_path, key="id").loader(on_error="skip", max_skipped=1) as loader:
        assert keys(loader) == ["3"]
    assert (
        "only the path 'a.jpg'" in loader.skipped[0].reason
        and "its key" in loader.skipped[1].reason
    )


@pytest.mark.parametrize("other", [ss.shards, ss.manifest])
def test_the_other_sources_point_here(folder, other):
    with pytest.raises(ss.StreamShardsError, match=r"ss\.parquet"):
        run(other(folder / "a.parquet"))


def test_commands_take_tables_but_a_folder_with_tars_means_its_tars(folder, capsys):
    def report(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert report("inspect", folder)["formats"] == {"JPEG": 14}
    assert report("verify", folder)["samples"] == report("index", folder)["samples"] == 14
    assert report("bench", folder)["delivered"] == 14
    assert report("get", folder, "7")["fields"]["text"]["text"] == "text 7"
    make_shards(folder, [2])
    assert report("verify", folder)["samples"] == report("verify", f"{folder}/*")["samples"] == 2


def test_a_joined_caption_is_not_taken_for_the_rows_own_text(tmp_path):
    pq.write_table(pa.table({"key": ["b", "a"], "text": ["alt", ""]}), tmp_path / "0.parquet")
    save(tmp_path / "new/0.json", b'{"a": {"caption": "new"}, "b": {"caption": "new"}}')
    rows = run(ss.parquet(tmp_path).join(tmp_path / "new").alt_text())
    assert [(row["__key__"], row["text"]) for row in rows] == [("b", "alt"), ("a", "")]


def test_times_need_no_pandas_and_a_cell_without_a_value_is_one_bad_row(tmp_path):
    time, ns = pa.timestamp("ns", "UTC"), 1704112245123456789
    columns = {
        "time": pa.array([ns] * 3, time),
        "nested": pa.array([[{"at": ns}]] * 3, pa.list_(pa.struct({"at": time}))),
        "named": pa.array([[("a", 1001)]] * 3, pa.map_(pa.string(), pa.duration("ns"))),
        "day": pa.array([0, 4_000_000, 0], pa.date32()),
        "text": pa.array([b"a", b"b", b"\xff"]).view(pa.string()),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    with ss.parquet(tmp_path).loader(on_error="skip", max_skipped=1) as loader:
        (row,) = loader
    assert row["time"].microsecond == row["nested"][0]["at"].microsecond == 123456
    assert row["named"][0][1].microseconds == 1
    day, text = (skip.reason for skip in loader.skipped)
    assert day.startswith("row 1 cannot be read in the column 'day'") and "'text'" in text
    with pytest.raises(ss.SampleError, match="a.parquet.*row 1 .*'day'"):
        run(ss.parquet(tmp_path))


def test_columns_in_folder_names_are_those_of_pyarrow(tmp_path):
    folders = {"label": ["a b/é", None, "7"], "n": ["007", "-3", "12"], "big": [2**40, 1, 2]}
    root = tmp_path / "run=1/data"
    pq.write_to_dataset(pa.table({"text": [*"abc"], **folders}), root, partition_cols=[*folders])
    files = ss.list_shards(f"{root}/**/*.parquet")
    for spec in (root, [*map(str, files)], str(files[0])):
        found = [{k: v for k, v in row.items() if k[:2] != "__"} for row in run(ss.parquet(spec))]
        expected = pq.read_table(spec).to_pylist()
        assert sorted(found, key=itemgetter("text")) == sorted(expected, key=itemgetter("text"))
    assert sorted(keys(run(ss.parquet(root, columns="n", key="n")))) == ["-3", "12", "7"]


def test_a_state_holds_nothing_of_the_folders_columns(tmp_path):
    with ss.parquet(path := write(tmp_path / "label=cat/a.parquet", 0, 11)).loader() as loader:
        next(iter(loader))
        state = loader.state_dict()  # of rows without the column, as 0.2.0 read any folder
    with ss.parquet(path.parents[1]).loader() as loader:
        loader.load_state_dict(state)
        assert [row["label"] for row in loader] == ["cat"] * 10


@pytest.mark.parametrize("way", ["dictionary", "list", "delta"])
def test_a_cell_that_repeats_is_unpacked_a_few_times_at_once(way, tmp_path):
    cells = pa.DictionaryArray.from_arrays([0] * 100 + [1] * 300, [b"", b"x" * 200_000])
    delta = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    cells = pa.ListArray.from_arrays(range(0, 401, 4), cells) if way == "list" else cells
    options = {"store_schema": False, **(delta if way == "delta" else {})}
    pq.write_table(pa.table({"image": cells}), tmp_path / "a.parquet", **options)
    batches = batches_of(pq.ParquetFile(tmp_path / "a.parquet"), ["image"], 1024)
    sizes = [batch.nbytes for batch in batches]
    assert sum(sizes) > 60_000_000 and max(sizes) < 19_000_000


def test_limits_bound_a_cell_and_a_row(tmp_path):
    cells = {"a": [b"x" * 100, b"x" * 101, b"x" * 99], "b": [[b"y" * 50], [], [b"y" * 30] * 2]}
    pq.write_table(pa.table(cells), tmp_path / "a.parquet")
    rows = ss.parquet(tmp_path, limits=ss.Limits(member_bytes=100, sample_bytes=50))
    with rows.loader(on_error="skip", max_skipped=1) as loader:
        assert keys(loader) == ["0"]
    cell, row = (skip.reason for skip in loader.skipped)
    assert "101 bytes in the column 'a', over the limit" in cell and "sample_bytes" in row
