import json
import pickle
import random
from pathlib import Path

import pytest
from helpers import all_keys, gzipped, keys, piped, run, save, tar

import streamshards as ss
from streamshards.cli import main

pytestmark = pytest.mark.usefixtures("own_cache")


def test_each_sample_is_found_by_number_and_by_key(paths):
    expected, found = run(ss.shards(paths)), pickle.loads(pickle.dumps(ss.lookup(paths)))
    assert len(found) == 17 and list(found) == expected and found[-1] == expected[-1]
    assert [found[sample["__key__"]] for sample in expected] == expected
    assert "2-3" in found and "9-9" not in found
    with pytest.raises(KeyError, match="first key is '0-0'"):
        found["9-9"]
    shuffled = run(ss.samples(found).shuffle().decode_image(4), processes=1)
    assert sorted(keys(shuffled)) == sorted(all_keys([5, 0, 9, 3]))


def test_unsorted_members_and_long_names(tmp_path):
    members = [(f"{'d' * 120}/{n}.{kind}", b"%d" % n) for n in range(9) for kind in ("a", "b")]
    random.Random(0).shuffle(members)
    path = save(tmp_path / "0.tar", [*members, (".DS_Store", b"x")])
    expected = {sample["__key__"]: sample for sample in run(ss.shards(path))}
    assert len(ss.lookup(path)) == 9
    assert {key: ss.lookup(path)[key] for key in expected} == expected


def test_a_remote_sample_takes_one_ranged_read(paths, server):
    urls = [server.add(f"{n}.tar", Path(path).read_bytes()) for n, path in enumerate(paths)]
    assert main(["index", *urls, "--offsets", "--out", f"{paths[0]}.json"]) == 0
    server.sent, found = 0, ss.lookup(urls)
    assert len(found) == 17 and server.sent == len(urls)
    server.requests.clear()
    assert found["2-4"] | {"__url__": paths[2]} == ss.lookup(paths)["2-4"]
    assert len(server.requests) == 1 and server.sent < 6000


def test_offsets_are_checked_against_the_shard(tmp_path):
    path = save(tmp_path / "0.tar", [("a.txt", b"1"), ("b.txt", b"2")])
    stale = ss.lookup(path)
    assert stale["b"]["txt"] == b"2"
    save(tmp_path / "0.tar", [("b.txt", b"3"), ("a.txt", b"4")])
    with pytest.raises(ss.SampleError, match="has changed"):
        stale["b"]
    assert ss.lookup(path)["b"]["txt"] == b"3"


def test_what_cannot_be_looked_up_says_why(paths, tmp_path):
    content = tar([("0-1.txt", b"x" * 2000)])
    for spec, cause in [
        ([*paths, save(tmp_path / "twin.tar", content)], "in several shards.*twin.tar"),
        (piped(paths), "is a pipe"),
        (save(tmp_path / "a.tar.gz", gzipped(content)), "is compressed"),
        (save(tmp_path / "cut.tar", content[:1500]), "cut.tar.*cut short"),
        (tmp_path / "none.tar", "none.tar.*no such file"),
    ]:
        with pytest.raises(ss.StreamShardsError, match=cause):
            ss.lookup(spec)["0-1"]


def test_get_shows_writes_or_pipes_a_sample(tmp_path, capsysbinary):
    path = save(tmp_path / "0.tar", [("../up/a.bin", b"\xff\0"), ("../up/a.txt", b"\x1b[2Jcat")])
    assert main(["get", path, "../up/a"]) == 0
    assert b"cat" in (shown := capsysbinary.readouterr().out) and b"\x1b" not in shown
    assert main(["get", path, "../up/a", "--field", "BIN"]) == 0
    assert capsysbinary.readouterr().out == b"\xff\0"
    assert main(["get", path, "../up/a", "--out", str(tmp_path / "out"), "--json"]) == 0
    assert json.loads(capsysbinary.readouterr().out)["fields"]["bin"] == {"bytes": 2, "text": None}
    assert sorted(each.name for each in (tmp_path / "out").iterdir()) == ["a.bin", "a.txt"]
    assert main(["get", path, "b"]) == 1
