"""`ss.dedup`: the hash, the grouping and the job."""

import itertools
import random

import numpy as np
import pyarrow as pa
import pytest
from helpers import WHITE, encode, flat, job_status, photo, save
from job_contract import files_in
from PIL import ExifTags, Image, ImageDraw

import streamshards as ss
from streamshards.jobs.database import scratch_database
from streamshards.jobs.dedup import grouping, hashing

PHOTOS = "astronaut", "chelsea", "coffee", "rocket"


def turned(image):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encode(image.rotate(90, expand=True), exif=exif, quality=90)


def logo(text, colour="black"):
    ImageDraw.Draw(image := flat(WHITE, size=(200, 200))).text((70, 90), text, colour)
    return encode(image)


def write(path, pictures):
    save(path, [(f"{n}.jpg", data) for n, data in enumerate(pictures)])


def found(data, out, column="duplicate_of"):
    rows = ss.shards(data).join(out, missing="drop")
    return {f"{x['__url__'][-5]}/{x['__key__']}": "/".join(x[column]) for x in rows if x[column]}


@pytest.fixture
def crawl(tmp_path):
    """Shard a has small copies of the photographs in b, and c has other copies."""
    photos = list(map(photo, PHOTOS))
    write(tmp_path / "data/a.tar", [encode(each.reduce(2)) for each in photos])
    write(tmp_path / "data/b.tar", [encode(each, quality=90) for each in photos])
    copies = encode(photos[0], quality=50), encode(photos[1], "PNG"), turned(photos[2])
    write(tmp_path / "data/c.tar", [*copies, encode(photo("camera")), b"<html>"])
    write(tmp_path / "test/a.tar", [encode(photo("coins")), encode(photos[3].reduce(3), "WEBP")])
    return tmp_path / "data"


COPIES = {f"a/{n}": f"b/{n}" for n in range(4)} | {f"c/{n}": f"b/{n}" for n in range(3)}


@pytest.fixture
def hashed(monkeypatch):
    keys, apply = [], hashing.HashPicture.apply
    noting = lambda self, value, item, _: keys.append(item.key) or apply(self, value, item, _)  # noqa: E731
    monkeypatch.setattr(hashing.HashPicture, "apply", noting)
    return keys


def test_copies_name_the_largest_and_first(crawl, cli, caplog):
    said = cli("dedup", "data", "--out", "dups", "--against", "test")
    assert "12 pictures hashed, 1 samples skipped" in said and "7 duplicates and 2 matches" in said
    caplog.clear()
    assert found(crawl, "dups") == COPIES
    assert found(crawl, "dups", "matches") == {"a/3": "a/1", "b/3": "a/1"} and not caplog.text
    pairs = [x["duplicate_of"] for x in ss.shards(crawl / "a.tar").join("dups")]
    assert {x["__url__"][-5:] for x in ss.shards(crawl).subset(pairs)} == {"b.tar"}
    assert "3 of 3 shards, 12 samples" in cli("status", "dups")


@pytest.mark.parametrize("shards", [["data"], []])
def test_preview_shows_each_group_with_the_kept_one_first(crawl, tmp_path, cli, shards):
    save(crawl / "d.tar", [("<b>.jpg", encode(photo("camera").reduce(2)))])
    cli("dedup", "data", "--out", "dups")
    assert "8 of 13 pictures are duplicates" in cli("preview", *shards, "--duplicates", "dups")
    groups = (tmp_path / "preview.html").read_text().split("<article>")[1:]
    assert sorted(each.count("base64,/9j/") for each in groups) == [2, 2, 3, 3, 3]
    assert all(each.index("kept") < each.index("bits away") for each in groups)
    assert "d &middot; &lt;b&gt;" in "".join(groups)
    assert "has no picture" in cli("preview", "data/a.tar", "--duplicates", "dups", code=1)


def test_only_what_is_new_is_hashed(crawl, tmp_path, hashed):
    out, test_set = tmp_path / "dups", tmp_path / "test"
    ss.dedup([crawl / "a.tar", crawl / "c.tar"], out)
    assert found([crawl / "a.tar"], out) == {f"a/{n}": f"c/{n}" for n in range(3)}
    hashed.clear()
    assert ss.dedup(crawl, out).counts["duplicates"] == 7 and len(hashed) == 4
    assert found(crawl, out) == COPIES
    assert ss.dedup(crawl, out, distance=24).counts["duplicates"] >= 7
    assert ss.dedup(crawl, out, against=test_set).counts["matches"] == 2 and len(hashed) == 6
    assert ss.dedup(crawl, out, against=crawl / "a.tar").counts["matches"] == 11
    assert ss.dedup(crawl, out).counts["matches"] == 0 and not found(crawl, out, "matches")
    ss.dedup(crawl, out, against=test_set)
    assert len(hashed) == 10
    (out / "b.json").unlink()
    assert "b.json is missing" in str(job_status(out)["unsound"])
    ss.dedup(crawl, out, against=test_set)
    ss.dedup(crawl, tmp_path / "fresh", against=test_set)
    assert files_in(out) == files_in(tmp_path / "fresh")


def test_a_shard_that_goes_or_changes_is_never_named(crawl, tmp_path, hashed):
    ss.dedup(crawl, out := tmp_path / "dups")
    (crawl / "b.tar").unlink()
    with pytest.raises(ss.ConfigError, match="1 shards that this run was not given"):
        ss.dedup(crawl, out)
    hashed.clear()
    ss.dedup(crawl, out, overwrite=True)
    assert found(crawl, out) == {f"a/{n}": f"c/{n}" for n in range(3)} and not hashed
    assert list(files_in(out)) == ["a.json", "c.json"] and not job_status(out)["remaining"]
    write(crawl / "c.tar", [logo("new")])
    with pytest.raises(ss.SampleError, match="has other content"):
        list(ss.shards(crawl).join(out))
    ss.dedup(crawl, out, overwrite=True)
    assert not found(crawl, out)


def test_a_rank_says_what_remains(crawl, tmp_path, caplog):
    options = {"against": tmp_path / "test", "world_size": 2}
    ss.dedup(crawl, out := tmp_path / "dups")
    first = ss.dedup(crawl, out, rank=1, **options)
    assert "1 of 1 shards are still to be read" in first.remaining in caplog.text
    assert job_status(out)["remaining"] and not first.counts
    assert found(crawl, out) and "dedup has not finished" in caplog.text
    assert ss.dedup(crawl, out, rank=0, **options).counts["matches"] == 2


def test_nearly_blank_pictures_are_copies_only_if_they_are_the_same(tmp_path):
    logos = [logo(f"Brand {n}") for n in range(30)] + [logo("Brand 0", "red")]
    plain = [encode(flat((n, n, n), size=(40, 40)), "PNG") for n in (0, 128, 255)]
    ramps = [Image.linear_gradient("L").point(lambda x, n=n: x // n) for n in (1, 2)]
    write(tmp_path / "data/a.tar", [*logos, *plain, *map(encode, ramps)])
    write(tmp_path / "data/b.tar", [logos[7], encode(flat(WHITE, size=(9, 9)))])
    ss.dedup(tmp_path / "data", tmp_path / "dups", distance=12, against=tmp_path / "data/b.tar")
    assert found(tmp_path / "data", tmp_path / "dups") == {"b/0": "a/7", "b/1": "a/33"}
    assert len(found(tmp_path / "data", tmp_path / "dups", "matches")) == 4


def test_odd_keys_empty_shards_and_refusals(crawl, tmp_path):
    data = encode(photo())
    save(tmp_path / "odd/a.tar", [("\udcff.jpg", data), ("</b>.jpg", data)])
    save(tmp_path / "odd/b.tar", [])
    ss.dedup(tmp_path / "odd", tmp_path / "dups")
    assert found(tmp_path / "odd", tmp_path / "dups") == {"a/</b>": "a/\udcff"}
    for options, cause in ({"distance": 25}, "at most 24"), ({"distance": -1}, "distance"):
        with pytest.raises(ss.ConfigError, match=cause):
            ss.dedup(crawl, tmp_path / "out", **options)
    with pytest.raises(ss.ConfigError, match="not a dedup job's"):
        ss.dedup(crawl, crawl)


@pytest.mark.parametrize("distance", range(25))
def test_some_mask_leaves_out_any_bits(distance):
    draws = random.Random(distance)
    for masks in {tuple(grouping.masks_for(distance, count)) for count in (10, 10**9)}:
        for _ in range(200):
            bits = sum(1 << bit for bit in draws.sample(range(64), distance))
            assert not all(mask & bits for mask in masks)


@pytest.mark.parametrize("distance", [0, 4, 7])
def test_the_groups_are_those_of_comparing_all_pairs(distance):
    """With chains, in which a duplicate's duplicate is kept, and with a crowd."""
    draws, hashes = random.Random(distance), []
    for size in (1, 2, 2, 3, 10, 30, 600):
        family = [draws.getrandbits(64)]
        while len(family) < size:
            flips = draws.sample(range(12 if size > 100 else 64), draws.randrange(4))
            family.append(draws.choice(family) ^ sum(1 << bit for bit in flips))
        hashes += family
    draws.shuffle(hashes)
    others, pixels = hashes[::50], [draws.randrange(1, 4) for _ in hashes]

    def bits(a, b):
        return (a ^ b).bit_count()

    kept, expected = [], {}
    for n in sorted(range(len(hashes)), key=lambda n: -pixels[n]):
        original = next((x for x in kept if bits(hashes[x], hashes[n]) <= distance), None)
        kept += [n] * (original is None)
        apart, match = min((bits(x, hashes[n]), at) for at, x in enumerate(others))
        expected[n] = original, match if apart <= distance else None
    with scratch_database("dedup", 200) as database:
        groups = grouping.Grouping(database)
        for name, values, sizes in (("pictures", hashes, pixels), ("reference", others, [1] * 13)):
            columns = {"key": [b"%d" % n for n in range(len(values))], "pixels": sizes}
            columns |= {"hash": np.array(values, np.uint64), "is_blank": [False] * len(values)}
            groups.add(name, 0, pa.table(columns))
        groups.resolve(distance)
        rows = {int(x[0]): (x[2] and int(x[2]), x[4] and int(x[4])) for x in groups.found_in(0)}
    assert rows == {n: each for n, each in expected.items() if each != (None, None)}
    assert all(bits(hashes[a], hashes[b]) > distance for a, b in itertools.combinations(kept, 2))


def test_white_logos_on_transparency_differ_and_unread_pictures_are_named(tmp_path, caplog):
    def white(text):
        ImageDraw.Draw(image := flat((0, 0, 0, 0), "RGBA")).text((9, 9), text, "white")
        return encode(image, "PNG")

    write(tmp_path / "data/a.tar", [white("one"), white("two"), white("one"), white("")])
    save(tmp_path / "data/loose.png", white("one"))
    ss.dedup(tmp_path / "data", tmp_path / "dups", against=tmp_path / "data")
    assert found(tmp_path / "data", tmp_path / "dups") == {"a/2": "a/0"}
    assert "its loose pictures are not read" in caplog.text
