import json
from pathlib import Path

import pytest
from helpers import RED, flat, keys

import streamshards as ss


def samples(count=5):
    for n in range(count):
        yield {
            "__key__": f"é/{'k' * 120}{n}",
            "png": flat(RED),
            "txt": "café",
            "json": {"n": n},
            "cls": n,
        }


def test_writing_is_reproducible_and_counted(tmp_path):
    first, second = (ss.write(samples(), tmp_path / name, shard_samples=2) for name in "ab")
    assert [Path(path).read_bytes() for path in first] == [
        Path(path).read_bytes() for path in second
    ]
    assert json.loads((tmp_path / "a/sizes.json").read_text()) == {
        "00000.tar": 2,
        "00001.tar": 2,
        "00002.tar": 1,
    }
    assert len(ss.shards(tmp_path / "a").decode_image().alt_text().loader()) == 5
    assert len(ss.write(samples(), tmp_path / "c", shard_bytes=1)) == 5
    with pytest.raises(ss.ConfigError, match="holds shards"):
        ss.write(samples(), tmp_path / "a")


def test_webdataset_reads_ours_and_we_read_its(tmp_path):
    import webdataset as wds

    ours = list(wds.WebDataset(ss.write(samples(), tmp_path), shardshuffle=False).decode("pil"))
    assert [(s["txt"], s["json"], s["cls"], s["png"].size) for s in ours] == [
        ("café", {"n": n}, n, (64, 48)) for n in range(5)
    ]
    with wds.TarWriter(str(tmp_path / "theirs.tar.gz")) as writer:
        for n, sample in enumerate(samples()):
            writer.write({**sample, "__key__": str(n)})
    theirs = list(ss.shards(tmp_path / "theirs.tar.gz").decode_image().alt_text())
    assert [(s["__key__"], s["text"]) for s in theirs] == [(str(n), "café") for n in range(5)]


@pytest.mark.parametrize(
    "bad",
    [{"__key__": key, "txt": "x"} for key in ("a.b", ".hidden", "../up", "2", "", 7)]
    + [{"__key__": "k"}, {"__key__": "k", "what": object()}],
)
def test_a_sample_that_would_not_come_back_leaves_only_whole_shards(bad, tmp_path):
    good = [{"__key__": str(n), "txt": "x"} for n in range(3)]
    with pytest.raises(ss.SampleError):
        ss.write([*good, bad], tmp_path, shard_samples=2)
    assert [path.name for path in tmp_path.iterdir()] == ["00000.tar"]
    assert keys(ss.shards(tmp_path)) == ["0", "1"]
