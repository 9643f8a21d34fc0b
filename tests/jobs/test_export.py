import csv
import json
import signal
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from helpers import RED, all_keys, encode, execute, flat, keys, make_shards, run, save

import streamshards as ss

PICTURE = encode(flat(RED))
CAPTIONS = {"a": "=1+1", "b": 'é, "two"\nlines'}


@pytest.fixture
def data(tmp_path):
    members = [(f"{key}.{x}", y) for key in "abc" for x, y in [("jpg", PICTURE), ("txt", b"alt")]]
    save(tmp_path / "data/0.tar", [("a.json", b'{"url": "u", "n": 1}'), *members])
    rows = {key: {"caption": text, "score": -0.5} for key, text in CAPTIONS.items()}
    save(tmp_path / "captions/0.json", json.dumps(rows).encode())
    return "export", "data", "--join", "captions", "--out", "out"


def test_new_tars_have_the_captions_inside_and_the_same_pictures(cli, data):
    assert cli(*data, "--text", "caption", "--json")["rows"] == 2
    a, b = run(ss.shards("out").decode())
    assert a["jpg"] == b["jpg"] == PICTURE and b["txt"] == CAPTIONS["b"]
    assert a["json"] == {"url": "u", "n": 1, "caption": "=1+1", "score": -0.5}
    assert len(ss.shards("out").loader()) == 2


def test_one_table_of_the_text_in_which_a_formula_stays_text(cli, data):
    cli(*data, "--format", "csv", "--field", "caption", "--field", "score")
    with open("out/table.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [
        ["__key__", "caption", "score"],
        ["a", "'=1+1", "-0.5"],
        ["b", CAPTIONS["b"], "-0.5"],
    ]
    assert "other settings" in cli(*data, "--format", "parquet", code=2)
    cli(*data, "--format", "parquet", "--overwrite")
    table = pq.read_table("out/table.parquet").to_pydict()
    assert (table["caption"], table["n"], table["txt"]) == (
        [*CAPTIONS.values()],
        [1, None],
        ["alt"] * 2,
    )
    assert not Path("out/table.csv").exists()


def test_loose_files_with_a_txt_each_or_with_metadata(cli, data):
    cli(*data, "--format", "files")
    assert Path("out/0/b.txt").read_text() == CAPTIONS["b"]
    assert Path("out/0/a.jpg").read_bytes() == PICTURE
    cli(*data, "--format", "imagefolder", "--text", "txt", "--field", "score", "--overwrite")
    assert not list(Path("out").rglob("*.txt"))
    rows = run(ss.manifest("out/metadata.jsonl", files="file_name"))
    assert [(x["file_name"], x["text"], x["score"]) for x in rows] == [(PICTURE, "alt", -0.5)] * 2


@pytest.mark.parametrize("format", ["tar", "files"])
def test_no_key_leads_out_of_the_folder_and_none_is_lost(tmp_path, format):
    odd = ["../../up", "/etc/x", "a/../b", "..", "", "a.b", "c\\..\\d", "\0", "é" * 300, "-rf"]

    class Odd(ss.Source):
        def parts(self):
            return ["part"]

        def read(self, part, start):
            return [{"__key__": key, "image": PICTURE, "text": ascii(key)} for key in odd][start:]

    out = tmp_path / "a/b/out"
    assert ss.export(ss.source(Odd()), out, format=format).rows == len(odd)
    assert all(out in path.parents for path in tmp_path.rglob("*") if path.is_file())
    if format == "tar":
        samples = run(ss.shards(out))
        assert not any(".." in key.split("/") or key[0] == "/" for key in keys(samples))
        texts = [sample["txt"].decode() for sample in samples]
    else:
        texts = [path.read_text() for path in (out / "part").iterdir() if path.suffix == ".txt"]
    assert sorted(texts) == sorted(map(ascii, odd))


def test_decoded_values_are_encoded_again(paths, tmp_path):
    pipeline = ss.shards(paths[0]).decode_image(4).alt_text().tokenize("bytes", length=5)
    ss.export(pipeline, tmp_path / "out")
    copy, original = run(ss.shards(tmp_path / "out").decode().decode_image())[0], run(pipeline)[0]
    assert copy["image"].equal(original["image"]) and copy["txt"] == "0-0"
    assert copy["input_ids.npy"].tolist() == original["input_ids"].tolist()


@pytest.mark.parametrize("format", ["tar", "imagefolder"])
def test_killed_ranks_go_on_and_the_last_one_merges(cli, tmp_path, format):
    make_shards(tmp_path / "data", sizes := [5, 4, 6, 3])
    killer = "import os\ndef die(p): return p.map(lambda s: os.kill(os.getpid(), 9) if s['__key__'] == '2-5' and os.environ.get('DIE') else s)"  # noqa: E501
    save(tmp_path / "killer.py", killer.encode())
    command = ["export", "data", "--out", "out", "--format", format, "--through", "killer:die"]
    command += ["--workers", "0", "--world-size", "2", "--rank"]
    killed = execute([sys.executable, "-m", "streamshards", *command, 0], {"DIE": "1"})
    assert killed.returncode == -signal.SIGKILL
    cli(*command, 1)
    merged = Path("out", "sizes.json" if format == "tar" else "metadata.jsonl")
    assert not merged.exists()
    report = cli(*command, 0, "--json")
    assert (report["done"], report["already_done"]) == (1, 1) and merged.exists()
    copy = ss.shards("out") if format == "tar" else ss.manifest(merged, key="text")
    assert keys(run(copy)) == all_keys(sizes) and not list(Path("out").rglob("*.tmp"))


def test_a_rerun_follows_changed_captions_and_a_broken_shard_leaves_no_file(cli, data, tmp_path):
    cli(*data)
    save(tmp_path / "captions/0.json", b'{"c": {"caption": "new"}}')
    assert cli(*data, "--json")["rows"] == 1 and keys(run(ss.shards("out"))) == ["c"]
    save(tmp_path / "data/0.tar", Path("data/0.tar").read_bytes()[:-9000])
    assert "0.tar" in cli(*data, code=1)
    assert not [path for path in Path("out").iterdir() if path.is_file()]


def test_the_users_own_files_are_never_overwritten(cli, data):
    assert "not an export's" in cli("export", "data", "--out", "data", "--overwrite", code=2)
    cli(*data)
    assert "holds the input" in cli("export", "out", "--out", "out", "--overwrite", code=2)


def test_a_store_takes_an_export(cli, data, bucket, own_cache):
    cli(*data[:-1], f"{bucket}/out")
    assert keys(run(ss.shards(f"{bucket}/out/"))) == ["a", "b"]
    assert ss.lookup(f"{bucket}/out/")["b"]["jpg"] == PICTURE
    cli(*data[:-1], f"{bucket}/table", "--format", "parquet")
    assert keys(run(ss.parquet(f"{bucket}/table/"))) == ["a", "b"]


def test_overwrite_leaves_nothing_of_other_settings_and_lost_files_come_back(paths, tmp_path):
    out = tmp_path / "out"
    ss.export(ss.shards(paths), out, format="imagefolder")
    next(out.rglob("2-3.jpeg")).unlink()
    assert ss.export(ss.shards(paths), out, format="imagefolder").done == 1
    ss.export(ss.shards(paths[0]).subset(["0-1"]), out, overwrite=True)
    assert keys(run(ss.shards(out))) == ["0-1"] and not list(out.rglob("*.jpeg"))
    with pytest.raises(ss.StreamShardsError, match="export is empty"):
        ss.export(ss.shards(paths).filter(lambda _: False), out, overwrite=True)


def test_an_imagefolder_has_no_name_that_datasets_takes_for_a_split(tmp_path):
    shard = save(tmp_path / "train-000.tar", [("test_1.jpg", PICTURE), ("contest.jpg", PICTURE)])
    ss.export(ss.shards(shard), tmp_path / "out", format="imagefolder")
    names = [row["file_name"] for row in ss.manifest(tmp_path / "out/metadata.jsonl")]
    assert names == ["trainSet-000/testSet_1.jpg", "trainSet-000/contest.jpg"]
