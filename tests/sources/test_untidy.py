"""Shards as people make them, from a path and through a pipe."""

import logging
import random
import tracemalloc

import pytest
from cases import cases
from helpers import BLUE, keys, make_shards, pair, run, save

import streamshards as ss

CASES = cases()
both_ways = pytest.mark.parametrize("way", ["{}", "pipe:cat {}"])


@both_ways
@pytest.mark.parametrize("name", CASES)
def test_case(name, way, tmp_path):
    content, expected = CASES[name]
    url = way.format(save(tmp_path / "case.tar", content))
    pipeline = ss.shards(url).decode_image(size=32).alt_text()
    if expected.get("broken"):
        with pytest.raises(ss.ShardError, match="case.tar"):
            run(pipeline, on_error="skip")
        return
    bad = expected.get("bad", [])
    if bad:
        with pytest.raises(ss.SampleError, match=f"case.tar, key '{bad[0]}', stage"):
            run(pipeline)
    with pipeline.loader(on_error="skip") as loader:
        samples = list(loader)
    assert [skip.key for skip in loader.skipped] == bad
    assert keys(samples) == list(expected["samples"])
    for sample, (text, colour) in zip(samples, expected["samples"].values()):
        assert sample["text"] == text
        assert sample["image"][:, 4, 4].tolist() == pytest.approx(colour, abs=12)


def scattered(seed, count=40):
    members = [(f"{n}.{kind}", f"{n}{kind}".encode()) for n in range(count) for kind in "xyz"]
    random.Random(seed).shuffle(members)
    return members


@pytest.mark.parametrize("room", [1, 50, 1 << 20])
@pytest.mark.parametrize(("way", "require"), [("{}", ()), ("pipe:cat {}", ["x", "Y", "w;z"])])
def test_members_in_any_order(way, require, room, tmp_path):
    url = way.format(save(tmp_path / "x.tar", scattered(room)))
    samples = list(ss.shards(url, require=require, limits=ss.Limits(waiting_bytes=room)))
    assert sorted(map(int, keys(samples))) == list(range(40))
    assert all(s[kind] == f"{s['__key__']}{kind}".encode() for s in samples for kind in "xyz")


def test_an_unsorted_stream_with_no_needs_suggests_require(tmp_path):
    with pytest.raises(ss.SampleError, match="require="):
        list(ss.shards(f"pipe:cat {save(tmp_path / 'x.tar', scattered(0))}"))


def test_waiting_members_spill_to_disk(tmp_path):
    members = [(f"{n}.big", bytes(1 << 20)) for n in range(80)] + [
        (f"{n}.txt", b"") for n in range(80)
    ]
    url = f"pipe:cat {save(tmp_path / 'x.tar', members)}"
    pipeline = ss.shards(url, require=["big", "txt"], limits=ss.Limits(waiting_bytes=1 << 20))
    tracemalloc.start()
    with pipeline.loader(workers=0) as loader:
        assert sum(len(sample["big"]) for sample in loader) == 80 << 20
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 << 20


@both_ways
def test_duplicates_and_orphans_leave_their_neighbours_whole(way, tmp_path):
    good = [member for n in range(10) for member in pair(f"g{n}")]
    members = [
        *good,
        *pair("twice"),
        pair("twice")[0],
        ("orphan.json", b"{}"),
        *pair("z"),
        *pair("g0", BLUE),
    ]
    pipeline = ss.shards(way.format(save(tmp_path / "x.tar", members))).decode_image(8).alt_text()
    with pipeline.loader(on_error="skip") as loader:
        assert keys(loader) == [*(f"g{n}" for n in range(10)), "z"]
    assert sorted(skip.key for skip in loader.skipped) == ["g0", "orphan", "twice"]


def test_litter_is_passed_over(tmp_path):
    litter = [
        "d/Thumbs.db",
        "desktop.ini",
        "__MACOSX/d/x.jpg",
        "d/a.jpeg:Zone.Identifier",
        "d\\._a.jpeg",
    ]
    image, text = pair("d/a")
    path = save(tmp_path / "x.tar", [image, *((name, b"?") for name in litter), text])
    assert [set(sample) for sample in ss.shards(path)] == [{"__key__", "__url__", "jpeg", "json"}]


def test_dots_in_names(tmp_path):
    path = save(tmp_path / "x.tar", pair("cat.1") + pair("cat.2"))
    with pytest.raises(ss.SampleError, match='split="last-dot"'):
        list(ss.shards(path).decode_image(8))
    assert keys(ss.shards(path, split="last-dot").decode_image(8).alt_text()) == ["cat.1", "cat.2"]


def test_require_makes_an_incomplete_sample_bad(tmp_path):
    with pytest.raises(ss.SampleError, match="no txt member"):
        list(ss.shards(save(tmp_path / "x.tar", pair("a")), require="txt"))


def test_skip_shards_goes_on_and_records(paths, tmp_path):
    broken = save(tmp_path / "broken.tar", CASES["cut-inside-member"][0])
    spec = [paths[0], broken, str(tmp_path / "absent.tar"), paths[3]]
    with ss.shards(spec).loader(on_error="skip-shards") as loader:
        assert keys(loader) == [*(f"0-{n}" for n in range(5)), "a", "3-0", "3-1", "3-2"]
    assert [(skip.url, skip.key) for skip in loader.skipped] == [(spec[1], None), (spec[2], None)]
    assert loader.stats()["skipped_shards"] == 2


def test_the_budget_the_records_and_the_log(caplog):
    def sometimes(sample):
        return {"x": 1 // (sample["n"] % 20)}

    rows = [{"n": n} for n in range(24_000)]
    with (
        caplog.at_level(logging.WARNING),
        ss.samples(rows).map(sometimes).loader(on_error="skip") as loader,
    ):
        assert sum(1 for _ in loader) == 22_800
    assert loader.stats()["skipped"] == 1200
    assert len(loader.skipped) == 1000
    assert loader.skipped[-1][1:3] == ("23980", "map")
    assert len(caplog.messages) < 12
    assert "skipped 1200 of 24000" in caplog.messages[-1]
    with pytest.raises(ss.StreamShardsError, match="11 of 201 .* max_skipped"):
        run(ss.samples(rows).map(sometimes), on_error="skip", max_skipped=0.01)


def test_a_pass_of_only_skips_raises(tmp_path):
    pipeline = ss.shards(make_shards(tmp_path, [2], bad={"0-0", "0-1"})).decode_image(8)
    with pytest.raises(ss.StreamShardsError, match="gave nothing"):
        run(pipeline, on_error="skip")
    with pytest.raises(ss.StreamShardsError, match="max_skipped|gave nothing"):
        run(pipeline.repeat().batch(4), on_error="skip")
