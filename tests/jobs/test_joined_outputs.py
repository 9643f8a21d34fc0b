import hashlib
import json
import logging
import os
import shutil

import pytest
from helpers import BLUE, RED, ROOT, gzipped, make_shards, pair, piped, run, save, tar

import streamshards as ss
from streamshards.cli import main
from streamshards.io.content_digests import tar_digests
from streamshards.sidecars import rows as row_files
from streamshards.transforms.tables import open_files


def caption(spec, out, **options):
    return ss.caption(spec, out, model=lambda images, texts: texts, progress=False, **options)


def joined(spec, out, **options):
    return [sample["caption"] for sample in run(ss.shards(spec).join(out), **options)]


def download(colour, text):
    ends = [[*pair(key), (f"{key}.bin", bytes(100_000))] for key in "az"]
    return tar([*ends[0], *pair("m", colour, text), *ends[1]])


def test_copies_and_mirrors_join_and_another_download_does_not(tmp_path, server):
    first, out = download(RED, "cat"), tmp_path / "out"
    save(tmp_path / "first/w/0.tar", first)
    caption(tmp_path / "first", out)
    copy = save(tmp_path / "copy/w/0.tar", first)
    packed = save(tmp_path / "packed/w/0.tar.gz", gzipped(first))
    for spec in (copy, packed, f"file://{copy}", piped([copy]), server.add("w/0.tar", first)):
        assert joined(spec, out) == ["one", "cat", "one"]
    second = download(BLUE, "dog")
    for path in (
        save(tmp_path / "b/w/0.tar", second),
        save(tmp_path / "c/w/0.tgz", gzipped(second)),
    ):
        for folder in (out, out / "w"):
            with pytest.raises(ss.SampleError, match="was made from .*first/w/0.tar"):
                joined(path, folder)
    pipeline = ss.shards(copy).join(out)
    assert len(run(pipeline)) == 3
    save(tmp_path / "copy/w/0.tar", second)
    with pytest.raises(ss.SampleError, match="other content"):
        run(pipeline)
    shutil.rmtree(out / ".streamshards")
    assert joined(copy, out) == ["one", "cat", "one"]


def test_an_old_record_refuses_only_what_it_can_tell(tmp_path):
    out = shutil.copytree(ROOT / "tests/golden/captions-v1", tmp_path / "out")
    (other,) = make_shards(tmp_path, [2])
    assert joined(other, out) == joined(ROOT / "tests/golden/shards/0.tar.gz", out)
    record = out / ".streamshards/shards/0.done"
    record.write_text(record.read_text().replace("0.tar.gz", "0.tar"))
    with pytest.raises(ss.SampleError, match="other content"):
        joined(other, out)


def test_two_models_in_a_folder_get_one_warning(paths, tmp_path, caplog):
    out = tmp_path / "out"
    caption(paths, out)
    caption(paths[0], out, seed=1, overwrite=True)
    assert len(joined(paths, out)) == 17
    assert caplog.text.count("two models or settings") == 1
    caption(paths, out, seed=1, overwrite=True)
    caplog.clear()
    assert len(joined(paths, out)) == 17 and not caplog.text


def test_each_bad_file_is_named_by_a_run_that_skips_and_by_preview(tmp_path, caplog, capsys):
    data, out = tmp_path / "data", tmp_path / "out"
    make_shards(data, [9, 9, 9, 9])
    caption(data, out)
    os.remove(out / "0.json")
    os.truncate(out / "1.json", 5)
    save(out / "2.json", (out / "2.json").read_bytes().replace(b': "2-', b': "x-'))
    assert len(joined(data, out, on_error="skip")) == 18
    assert [f"{n}.json" in caplog.text for n in range(4)] == [True, True, True, False]
    caplog.set_level(logging.WARNING, "streamshards")  # puts back the level that preview sets
    page = tmp_path / "page.html"
    assert main(["preview", str(data), f"--captions={out}", f"--out={page}"]) == 1
    for text in (capsys.readouterr().out, page.read_text()):
        assert "0.json for this shard" in text and "1.json cannot be joined" in text


@pytest.fixture
def many(tmp_path, monkeypatch):
    """150 shards with files that all lie past the allowance, and a list of the parses."""
    rows = ({"__key__": str(n % 4), "txt": "x"} for n in range(600))
    ss.write(rows, tmp_path / "data", shard_samples=4)
    for n in range(150):
        content = {str(key): {"caption": n} for key in range(4)}
        save(tmp_path / f"out/{n:05d}.json", json.dumps(content).encode())
    parses, parse = [], row_files.parse_json
    monkeypatch.setattr(open_files, "_KEPT_BYTES", 0)
    monkeypatch.setattr(row_files, "parse_json", lambda *given: parses.append(1) or parse(*given))
    return parses


@pytest.mark.parametrize(("window", "open_shards"), [(2, 150), (64, 64), (128, 100), (500, 8)])
def test_each_file_is_parsed_once(many, tmp_path, window, open_shards):
    pipeline = ss.shards(tmp_path / "data").shuffle(window, open_shards=open_shards)
    samples = run(pipeline.join(tmp_path / "out"), workers=0)
    assert all(f"{sample['caption']:05d}" in sample["__url__"] for sample in samples)
    assert (len(samples), len(many)) == (600, 150)


def test_the_files_of_finished_shards_are_let_go(many, tmp_path):
    with ss.shards(tmp_path / "data").join(tmp_path / "out").loader(workers=0) as loader:
        assert [len(list(loader)) for _ in range(3)] == [600] * 3
    assert len(many) == 450


@pytest.mark.parametrize("size", [1000, 16 << 20, (17 << 20) + 5])
def test_the_digests_of_a_tar_are_those_that_records_hold(tmp_path, size):
    data = b"x" * 257 + b"ustar" + os.urandom(size - 262)
    start, whole = (hashlib.sha256(each).hexdigest()[:16] for each in (data[: 16 << 20], data))
    path = save(tmp_path / "0.tar", data)
    assert tar_digests(path, ss.Limits(), to_the_end=True) == (start, whole)
    assert tar_digests(path, ss.Limits(), to_the_end=False) == (start, None)


def test_a_huge_side_file_or_file_to_pack_is_refused_unread(paths, tmp_path, cli):
    for path in (save(tmp_path / "side/0.json", b"{}"), save(tmp_path / "photos/a.jpg", b"x")):
        os.truncate(path, 3 << 30)
    with pytest.raises(ss.SampleError, match="0.json has 3,221,225,472 bytes.*member_bytes"):
        run(ss.shards(paths[0]).join("side"))
    assert "too many for a member" in cli("pack", "photos", "--out", "packed", code=2)
