import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import BLUE, RED, ROOT, encode, flat, plain, run, save

import streamshards as ss


@pytest.fixture
def rows(tmp_path):
    for n in range(6):
        save(tmp_path / f"{n}.png", encode(flat((n, 0, 0)), "PNG"))
    lines = "\n".join(json.dumps({"image": f"{n}.png"}) for n in range(6))
    return save(tmp_path / "rows.jsonl", lines.encode())


def test_what_hits_and_what_misses(rows, tmp_path):
    calls = []

    def misses(size=16, **options):
        calls.clear()
        chain = (
            ss.manifest(rows, files="image")
            .decode_image(size)
            .filter(lambda s: calls.append(s) or s["__key__"] != "5")
        )
        expected = plain(list(chain))
        calls.clear()
        assert plain(list(chain.cache(tmp_path / "cache", 4, **options))) == expected
        return len(calls)

    assert [misses(), misses(), misses(8), misses(version=2), misses()] == [6, 0, 6, 6, 0]
    save(tmp_path / "3.png", encode(flat(BLUE), "PNG"))
    assert [misses(readonly=True), misses(), misses()] == [1, 1, 0]
    os.utime(rows, (0, 0))
    assert misses() == 6


@pytest.mark.parametrize("processes", [0, 2])
def test_a_second_pass_needs_no_original(processes, rows, tmp_path):
    chain = ss.manifest(rows, files="image").decode_image(16).cache(tmp_path / "cache")
    with chain.loader() as holding_files_open:
        first = plain(list(holding_files_open))
        for path in tmp_path.glob("*.png"):
            path.unlink()
        assert plain(run(chain, processes=processes)) == first


def test_a_changed_tar_member_misses(tmp_path):
    for colour in (RED, BLUE):
        path = save(tmp_path / "x.tar", [("a.png", encode(flat(colour), "PNG"))])
        (sample,) = ss.shards(path).decode_image(4).cache(tmp_path / "cache")
        assert sample["image"][:, 0, 0].tolist() == list(colour)


def rich(sample):
    tensors = [torch.ones(2, 3, dtype=torch.bfloat16).T, torch.tensor(True), torch.ones(0)]
    return {
        **sample,
        "all": {1: (None, b"\0", "é", 1.5, np.float32(2)), "t": tensors, "a": np.eye(2)},
    }


def test_a_cache_of_format_1_opens_whole(tmp_path):
    shutil.unpack_archive(ROOT / "tests/golden/cache-v1.tar.gz", tmp_path, filter="data")
    source = ss.samples([{"n": 1}]).map(rich)
    with source.cache(tmp_path / "cache", 1, readonly=True).loader() as loader:
        (cached,) = loader
    assert plain(cached) == plain(next(iter(source))) | {"written": "by format 1"}


def test_refusals(rows, tmp_path):
    source = ss.manifest(rows, files="image")
    for random in (source.decode_image(8, crop="random"), source.map(print, rng=True)):
        with pytest.raises(ss.ConfigError, match="random"):
            random.cache(tmp_path / "cache")
    list(source.cache(tmp_path / "cache", 2))
    save(tmp_path / "new/cache.json", b'{"format": 2, "shards": 32}')
    attempts = {
        "shards=2": source.cache(tmp_path / "cache", 3),
        "format 2": source.cache(tmp_path / "new"),
        "no cache": source.cache(tmp_path / "absent", readonly=True),
        "other files": source.cache(tmp_path),
        "Image cannot be cached": source.decode_image(transform=lambda x: x).cache(
            tmp_path / "cache", 2
        ),
    }
    for message, chain in attempts.items():
        with pytest.raises(ss.StreamShardsError, match=message):
            run(chain, on_error="skip")


def test_it_grows_is_shared_and_survives_a_kill(tmp_path):
    code = f"""import sys, torch, streamshards as ss
def big(sample):
    return {{**sample, "x": torch.full((1 << 20,), sample["n"], dtype=torch.uint8)}}
chain = ss.samples([{{"n": n}} for n in range(200)]).shuffle().map(big).cache({str(tmp_path)!r}, 1)
for sample in chain.loader(seed=int(sys.argv[1])):
    assert (sample["x"] == sample["n"]).all()
    print(flush=True)
    if sys.argv[1] == "0":
        input()"""

    def start(seed):
        return subprocess.Popen(
            [sys.executable, "-c", code, seed], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    with start("0") as victim:
        victim.stdin.write(b"\n" * 20)
        victim.stdin.flush()
        for _ in range(10):
            victim.stdout.readline()
        victim.send_signal(signal.SIGKILL)
    assert [len(each.communicate()[0]) for each in [start("1"), start("2")]] == [200, 200]
    assert (tmp_path / "000.lmdb").stat().st_size > 200 << 20
