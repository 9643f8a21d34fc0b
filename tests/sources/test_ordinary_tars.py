"""Tars that GNU tar and webdataset both read."""

import os
import subprocess
import tarfile

import pytest
import webdataset
from helpers import gzipped, keys, pair, run, save, tar, through_json

import streamshards as ss


def gnu_tar(folder, *arguments):
    subprocess.run(["tar", "-cf", "x.tar", *arguments], cwd=folder, check=True)
    return str(folder / "x.tar")


def contents(samples):
    return [
        {field: value for field, value in each.items() if field[0] != "_" or field == "__key__"}
        for each in samples
    ]


def block(name, payload=b"", kind=tarfile.REGTYPE, dialect=tarfile.GNU_FORMAT, **fields):
    info = tarfile.TarInfo(name)
    info.size, info.type = len(payload), kind
    for field, value in fields.items():
        setattr(info, field, value)
    return info.tobuf(dialect) + payload + bytes(-len(payload) % 512)


A, Z, END = block("a.txt", b"first"), block("z.txt", b"last"), bytes(1024)
BETWEEN = {
    "a volume label": block("label.txt", kind=b"V"),
    "a device": block("null.txt", kind=tarfile.CHRTYPE),
    "a named pipe": block("fifo.txt", kind=tarfile.FIFOTYPE),
    "a dumped directory": block("v1.0", b"Ya.txt\0\0", kind=b"D"),
    "a directory with a size": block("v1.0", kind=tarfile.DIRTYPE, size=4096),
    "a directory of v7": block("v1.0/", kind=tarfile.AREGTYPE),
    "a contiguous file": block("b.txt", b"b", kind=tarfile.CONTTYPE),
    "a global header": block("pax_global_header", b"13 comment=a\n", kind=tarfile.XGLTYPE),
    "a Solaris header": block("x", b"14 path=c.txt\n", kind=b"X") + block("b.txt", b"b"),
    "a size in PAX": block("b.txt", b"b", dialect=tarfile.PAX_FORMAT, pax_headers={"size": "1"}),
    "a large user id": block("b.txt", b"b", uid=1 << 40, mtime=-5),
    "metadata": block("__index__", b"?") + block("__meta__/stats.json", b"{}"),
    "no extension": block("README", b"?"),
    "a link with no extension": block("latest", kind=tarfile.SYMTYPE, linkname="elsewhere"),
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("way", ["{}", "pipe:cat {}"])
@pytest.mark.parametrize("odd", BETWEEN)
def test_odd_members_give_what_webdataset_gives(odd, way, tmp_path):
    path = save(tmp_path / "x.tar", A + BETWEEN[odd] + Z + END)
    expected = contents(webdataset.WebDataset(path, shardshuffle=False))
    assert (expected[0]["txt"], expected[-1]["txt"]) == (b"first", b"last")
    assert contents(ss.shards(way.format(path))) == expected


def test_pictures_that_webdataset_passes_over_are_named(tmp_path):
    path = save(tmp_path / "x.tar", [*pair("a"), *pair("__thumbs__/a"), *pair("b")])
    with pytest.warns(RuntimeWarning, match="passed over '__thumbs__/a'"):
        assert keys(ss.shards(path).decode_image(8).alt_text()) == ["a", "b"]


def test_bytes_after_the_end_marker_are_named_but_the_marker_is_needed(tmp_path):
    with pytest.warns(RuntimeWarning, match="passed over 9 bytes after its end marker"):
        assert keys(ss.shards(save(tmp_path / "x.tar", A + Z + END + b"signature"))) == ["a", "z"]
    with pytest.raises(ss.ShardError, match="no end marker"):
        list(ss.shards(save(tmp_path / "x.tar", A + Z)))


@pytest.mark.parametrize("dialect", ["gnu", "pax"])
def test_links_are_followed_in_a_file_and_bad_in_a_stream(dialect, tmp_path):
    long = "n" * 120
    save(tmp_path / f"d/{long}.txt", b"one")
    os.link(tmp_path / f"d/{long}.txt", tmp_path / "d/hard.txt")
    os.symlink("hard.txt", tmp_path / "d/soft.txt")
    os.symlink("../z.txt", tmp_path / "d/ahead.txt")
    save(tmp_path / "z.txt", b"last")
    names = [f"d/{key}.txt" for key in (long, "hard", "soft", "ahead")]
    path = gnu_tar(tmp_path, f"--format={dialect}", *names, "z.txt", "z.txt")
    with ss.shards(path).loader(on_error="skip") as loader:
        states = [(each["txt"], through_json(loader.state_dict())) for each in loader]
        assert [text for text, _ in states[:4]] == [b"one", b"one", b"one", b"last"]
        loader.load_state_dict(states[1][1])
        assert next(iter(loader))["txt"] == b"one"
    with ss.shards(f"pipe:cat {path}").loader(on_error="skip") as loader:
        list(loader)
    reasons = {skip.key: skip.reason for skip in loader.skipped}
    assert "--hard-dereference" in reasons["d/hard"] and "--dereference" in reasons["d/soft"]


def test_a_link_never_leads_out_of_the_shard_or_round_for_ever(tmp_path):
    outside = save(tmp_path / "outside.txt", b"secret")
    links = {"out.txt": outside, "ping.txt": "pong.txt", "pong.txt": "ping.txt"}
    blocks = [block(name, kind=tarfile.SYMTYPE, linkname=to) for name, to in links.items()]
    path = save(tmp_path / "x.tar", A + b"".join(blocks) + Z + END)
    with ss.shards(path).loader(on_error="skip") as loader:
        assert keys(loader) == ["a", "z"]
    out, ping, _ = (skip.reason for skip in loader.skipped)
    assert "is not in the shard" in out and "circle" in ping


@pytest.mark.parametrize("way", ["{}", "pipe:cat {}"])
@pytest.mark.parametrize("form", ["gnu", "0.0", "0.1", "1.0"])
def test_sparse_members(form, way, tmp_path):
    with open(tmp_path / "a.bin", "wb") as file:
        for hole in range(30):
            file.seek(hole << 16)
            file.write(b"%d" % hole)
    save(tmp_path / "z.bin", b"last")
    options = ["--format=gnu"] if form == "gnu" else ["--format=pax", f"--sparse-version={form}"]
    url = way.format(gnu_tar(tmp_path, "-S", *options, "a.bin", "z.bin"))
    assert {each["__key__"]: each["bin"] for each in ss.shards(url)} == {
        "a": (tmp_path / "a.bin").read_bytes(),
        "z": b"last",
    }


def sorted_then(appended, size):
    members = [(f"{n}.{kind}", bytes(size)) for n in range(30) for kind in "xy"]
    return [each for each in members if each[0] not in appended] + [(n, b"late") for n in appended]


@pytest.mark.parametrize("size", [10, 40_000])
@pytest.mark.parametrize(
    "appended", [[f"{n}.cls" for n in range(30)], ["3.cls"], ["20.y"]], ids=["all", "one", "usual"]
)
def test_members_appended_to_a_sorted_file_need_no_require(appended, size, tmp_path):
    pipeline = ss.shards(save(tmp_path / "x.tar", sorted_then(appended, size)))
    with pipeline.loader() as loader:
        steps = [(each, through_json(loader.state_dict())) for each in loader]
        samples = [each for each, _ in steps]
        loader.load_state_dict(steps[24][1])
        assert list(loader) == samples[25:]
    assert sorted(map(int, keys(samples))) == list(range(30))
    late = [f"{s['__key__']}.{field}" for s in samples for field in s if s[field] == b"late"]
    assert sorted(late) == sorted(appended)


@pytest.mark.parametrize("pack", [tar, lambda members: gzipped(tar(members))], ids=["tar", "gzip"])
def test_a_sample_of_too_many_members_leaves_its_neighbours(pack, tmp_path):
    members = [("a.x", bytes(9000)), *((f"b.{n}", bytes(1000)) for n in range(50)), ("c.x", b"")]
    path = save(tmp_path / "x.tar", pack(members))
    with ss.shards(path, limits=ss.Limits(sample_bytes=5000)).loader(on_error="skip") as loader:
        assert keys(loader) == ["a", "c"]
    assert [(skip.key, "sample_bytes" in skip.reason) for skip in loader.skipped] == [("b", True)]


def test_a_sample_of_many_gigabytes_is_refused(tmp_path):
    size = 300 << 20
    with open(tmp_path / "x.tar", "wb") as file:
        for n in range(100):
            file.write(block(f"a.{n}", size=size))
            file.seek(size, os.SEEK_CUR)
        file.write(Z + END)
    assert keys(run(ss.shards(tmp_path / "x.tar"), on_error="skip", workers=0)) == ["z"]


def test_a_compressed_sample_of_many_gigabytes_is_not_unpacked_to_its_end(tmp_path):
    size = 100 << 20
    zeros = gzipped(bytes(size))
    members = (gzipped(block(f"a.{n}", size=size)) + zeros for n in range(30))
    path = save(tmp_path / "x.tar", b"".join(members) + gzipped(END))
    with pytest.raises(ss.ShardError, match="'a' unpacks to far more.*sample_bytes"):
        run(ss.shards(path, limits=ss.Limits(sample_bytes=1000)), on_error="skip")
