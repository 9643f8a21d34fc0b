"""A job touches only its own folder, and there takes away only what it recorded."""

import json
import os
import random
from pathlib import Path
from urllib.parse import unquote

import fsspec
import pytest
from helpers import RED, encode, flat, job_status, keys, make_shards, pair, run, save

import streamshards as ss
from streamshards.io.output.file_names import file_name, path_fault, shard_path

PICTURE = encode(flat(RED))
FORMATS = ["tar", "parquet", "csv", "files", "imagefolder"]


def odd_texts(count):
    pieces = [*"./\\%~ -_:\0\n\x1b\x85aAé\u202e\udcff\ud800😀", "..", "%2F", "%7E", "2", "x" * 99]
    draws = random.Random(0)
    return {"".join(draws.choices(pieces, k=draws.randrange(7))) for _ in range(count)}


def files_below(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_file_names_are_printable_short_distinct_and_inside():
    texts = odd_texts(20_000)
    texts |= set(map(file_name, texts))
    for dots in (True, False):
        names = {file_name(text, dots=dots): text for text in texts}
        assert len(names) == len(texts)
        assert all(names.get(file_name(x, dots=dots, hashed=True), x) == x for x in texts)
        for name, text in names.items():
            assert name.isprintable() and len(name.encode()) <= 200 and name[0] not in ".-"
            assert not {*"/\\"} & {*name} and path_fault(name) is None
            assert "%7E" in name or unquote(name, errors="surrogatepass") == text
    for path in map(shard_path, texts):
        assert path.isprintable() and not any(part[0] == "." for part in path.split("/"))
        assert shard_path(path) == path
    for name in ("000123", "IMG_2041.v2", "my cat (1)", "café", "猫", "50% off", "a~b"):
        assert file_name(name) == shard_path(name) == name


@pytest.mark.parametrize("stem", ["..", ".", ".streamshards", "a\nb", "\x1b[2J"])
def test_no_shards_name_leads_out_of_the_folder_or_hides_its_output(tmp_path, stem, cli):
    shard = save(tmp_path / f"data/{stem}.tar", pair("a"))
    save(tmp_path / "home/mine.doc", b"mine")
    for format in FORMATS:
        ss.export(ss.shards(shard), tmp_path / "home/out", format=format, overwrite=True)
        visible = [x for x in files_below(tmp_path / "home/out") if not x.startswith(".stream")]
        assert visible and all(x.isprintable() and x[0] != "." for x in visible)
    assert sorted(os.listdir(tmp_path / "home")) == ["mine.doc", "out"]
    ss.annotate(ss.shards(shard).batch(1), lambda _: {"n": [1]}, "rows", progress=False)
    save(tmp_path / "table.csv", b"key,m\na,2\n")
    cli("align", shard, "table.csv", "--on", "__key__", "--out", "aligned")
    assert [(s["n"], s["m"]) for s in ss.shards(shard).join("rows").join("aligned")] == [(1, "2")]


def test_a_record_that_names_a_file_outside_deletes_nothing(paths, tmp_path):
    ss.export(ss.shards(paths), out := tmp_path / "out", format="files")
    mine, record = save(tmp_path / "mine.jpg", b"mine"), out / ".streamshards/shards/0.done"
    loose = {"../mine.jpg": None, mine: None}
    record.write_text(json.dumps(json.loads(record.read_text()) | {"loose": loose}))
    ss.export(ss.shards(paths), out, format="files", overwrite=True)
    assert Path(mine).exists() and not (out / ".streamshards/kept").exists()


@pytest.mark.parametrize("format", ["tar", "files", "imagefolder"])
def test_keys_that_look_alike_are_all_written(tmp_path, format):
    alike = ["a/b", "a%2Fb", "A/b", "c", "c.jpg", "c.JPG", "c%2Ejpg", "train", "trainSet", "", "%"]

    class Alike(ss.Source):
        def parts(self):
            return ["part"]

        def read(self, part, start):
            return [{"__key__": key, "jpg": PICTURE, "text": ascii(key)} for key in alike][start:]

    out = tmp_path / "out"
    assert ss.export(ss.source(Alike()), out, format=format).rows == len(alike)
    found = keys(run(ss.shards(out))) if format == "tar" else out.rglob("*.jpg")
    assert len({str(each) if format == "tar" else str(each).lower() for each in found}) == 11


def test_get_does_not_write_one_sample_over_another(tmp_path, cli):
    shard = save(tmp_path / "0.tar", [("a/x.txt", b"one"), ("b/x.txt", b"two")])
    for key in ("a/x", "b/x", "a/x"):
        cli("get", shard, key, "--out", "out")
    assert files_below(tmp_path / "out") == {"x.txt", "b%2Fx.txt"}


@pytest.mark.parametrize(
    ("format", "name"),
    [("tar", "0.tar"), ("tar", "sizes.json"), ("csv", "table.csv"), ("files", "0/0-1.txt")],
)
def test_an_edited_file_of_an_export_is_named_kept_and_copied(paths, tmp_path, format, name):
    data, out = ss.shards(paths), tmp_path / "out"
    ss.export(data, out, format=format)
    written = (out / name).read_bytes()
    save(out / name, edit := b"X" + written[1:])
    save(out / "0/notes.txt", b"mine")
    assert job_status(out)["edited"] == [str(out / name)]
    assert ss.export(data, out, format=format).done == 0 and (out / name).read_bytes() == edit
    assert ss.export(data, out, format=format, overwrite=True).done == 4
    (copy,) = files_below(out / ".streamshards/kept")
    assert (out / ".streamshards/kept" / copy).read_bytes() == edit
    assert (out / name).read_bytes() == written and (out / "0/notes.txt").exists()


def test_a_users_file_in_the_way_of_a_loose_one_is_copied(paths, tmp_path):
    ss.export(ss.shards(paths[0]), out := tmp_path / "out", format="files")
    save(out / "2/2-0.txt", b"mine")
    ss.export(ss.shards(paths), out, format="files")
    assert [x.read_bytes() for x in (out / ".streamshards/kept").rglob("*.txt")] == [b"mine"]


def test_a_cut_tar_and_a_lost_table_are_named_and_made_again(paths, tmp_path, cli):
    ss.export(ss.shards(paths), out := tmp_path / "out")
    os.truncate(out / "2.tar", 4096)
    assert "2.tar is damaged" in cli("status", out, code=1)
    assert ss.export(ss.shards(paths), out).done == 1
    os.remove(out / "sizes.json")
    assert "sizes.json is not made" in cli("status", out, code=1)
    assert ss.export(ss.shards(paths), out).done == 0 and len(ss.shards(out).loader()) == 17


def test_what_a_stopped_export_left_goes_with_other_settings(tmp_path):
    def stop(sample):
        if sample["__key__"] == "0-70":
            raise ss.ConfigError("stop")
        return sample

    data, out = ss.shards(make_shards(tmp_path / "data", [80])), tmp_path / "out"
    with pytest.raises(ss.StreamShardsError, match="stop"):
        ss.export(data.map(stop), out, format="files", workers=0)
    assert len(list(out.glob("0/*.jpeg"))) >= 32
    save(out / "0/.0-1.jpeg.0123456789ab.tmp", b"half")
    ss.export(data, out, overwrite=True)
    assert {x for x in files_below(out) if x[0] != "."} == {"0.tar", "sizes.json"}


def test_an_export_has_each_shard_once_however_it_is_named(tmp_path):
    make_shards(tmp_path / "data/a", [2])
    make_shards(tmp_path / "other", [3])
    for format in ("tar", "files"):
        for spec in ("data/a", "data"):
            ss.export(ss.shards(tmp_path / spec), tmp_path / format, format=format)
        assert job_status(tmp_path / format)["captions"] == 2
    assert keys(run(ss.shards(tmp_path / "tar"))) == ["0-0", "0-1"]
    assert len(list(tmp_path.glob("files/**/*.jpeg"))) == 2
    ss.export(ss.shards(tmp_path / "other"), tmp_path / "out")
    with pytest.raises(ss.ConfigError, match="another shard"):
        ss.export(ss.shards(tmp_path / "data/a"), tmp_path / "out")


@pytest.mark.parametrize("store", ["s3", "memory"])
def test_a_large_file_goes_to_a_store_in_pieces_and_whole(tmp_path, store, request, monkeypatch):
    monkeypatch.setattr("streamshards.io.output.locations._PIECE", 5 << 20)
    out = f"{request.getfixturevalue('bucket') if store == 's3' else f'memory:/{tmp_path}'}/out"
    members = [(f"{n}.bin", random.randbytes(300_000)) for n in range(70)]
    shard, client = save(tmp_path / "0.tar", members), fsspec.filesystem(store)
    whole = Path(shard).read_bytes()
    os.truncate(shard, 20 << 20)
    with pytest.raises(ss.JobError, match="cut"):
        ss.export(ss.shards(shard), out)
    client.invalidate_cache()
    assert not client.exists(f"{out}/0.tar") and list(job_status(out)["failed"]) == ["0"]
    save(Path(shard), whole)
    ss.export(ss.shards(shard), out)
    assert client.cat_file(f"{out}/0.tar") == whole and job_status(out)["done"] == 1


def test_a_conflict_over_the_jobs_record_is_tried_again(paths, bucket, monkeypatch):
    from moto.s3.exceptions import S3ClientError
    from moto.s3.responses import S3Response

    class Conflict(S3ClientError):
        code = 409

    def put(self, *arguments):
        if self.headers.get("If-None-Match") and next(conflicts, False):
            raise Conflict("ConditionalRequestConflict", "try again")
        return plain_put(self, *arguments)

    conflicts, plain_put = iter([True, True]), S3Response.put_object
    monkeypatch.setattr(S3Response, "put_object", put)
    assert ss.export(ss.shards(paths[0]), f"{bucket}/out").rows == 5 and not list(conflicts)


def test_an_emptied_picture_comes_back_and_a_removed_shard_is_named(paths, tmp_path, caplog):
    ss.export(ss.shards(paths), out := tmp_path / "out", format="imagefolder")
    os.truncate(out / "0/0-1.jpeg", 0)
    assert ss.export(ss.shards(paths[:3]), out, format="imagefolder").done == 1
    assert "also holds 1 shards that this run was not given" in caplog.text
