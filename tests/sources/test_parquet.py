import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import RED, encode, flat, keys, make_shards, run, save

import streamshards as ss
from streamshards.cli import main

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
