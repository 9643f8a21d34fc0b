"""What the loader costs beside decoding."""

import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

import webdataset

import streamshards as ss

from .measuring import FOLDER, corpus, count, drain, race, ratio, reference_job


def reading(shards: list[str]) -> dict[str, Any]:
    rates = race(
        {
            "webdataset": lambda: count(webdataset.WebDataset(shards, shardshuffle=False)),
            "streamshards": lambda: drain(ss.shards(shards)),
            "streamshards, workers=0": lambda: drain(ss.shards(shards), workers=0),
        },
        rounds=15,
    )
    return {"samples/s": rates, "over webdataset": ratio(rates, "streamshards", "webdataset")}


def order_and_layout(shards: list[str], scratch: Path) -> dict[str, Any]:
    with tarfile.open(scratch / "one.tar", "w") as joined:
        for shard in shards:
            with tarfile.open(shard) as part:
                for member in part:
                    joined.addfile(member, part.extractfile(member))
    plain, one = reference_job(ss.shards(shards)), reference_job(ss.shards(scratch / "one.tar"))
    shuffled = reference_job(ss.shards(shards).shuffle(1000))

    def saving_each_step() -> int:
        with shuffled.loader() as loader:
            return sum(len(batch["image"]) for batch in loader if loader.state_dict())

    rates = race(
        {
            "plain": lambda: drain(plain),
            "shuffled": saving_each_step,
            "one shard": lambda: drain(one),
        },
        rounds=7,
    )
    return {
        "shuffled, with a state each step, over plain": ratio(rates, "shuffled", "plain"),
        "one shard over eight": ratio(rates, "one shard", "plain"),
    }


def time_with_the_gil() -> dict[str, Any]:
    """py-spy samples only the thread that holds the GIL, 500 times a second."""
    with tempfile.NamedTemporaryFile("r") as profile:
        sampler = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking"]
        options = ["--rate=500", "--format=raw", f"--output={profile.name}"]
        job = [sys.executable, "-m", __name__]
        done = subprocess.run([*sampler, *options, "--", *job], capture_output=True, text=True)
        stacks = [line.rpartition(" ") for line in profile.read().splitlines()]
    samples = next(int(line) for line in done.stdout.splitlines() if line.isdecimal())
    in_the_pass = [
        int(n)
        for stack, _, n in stacks
        if "concurrency.py" in stack or "threads.py" in stack or "(streamshards/loader.py" in stack
    ]
    return {"microseconds a sample": round(sum(in_the_pass) / 500 / samples * 1e6, 1)}


def many_shards(shards: list[str], scratch: Path) -> dict[str, Any]:
    """The spec names 200,000 shards. Only those that the first batch reads need to exist."""
    for number in range(8):
        (scratch / f"{number:06d}.tar").symlink_to(Path(shards[number]).resolve())
    start = time.perf_counter()
    next(iter(reference_job(ss.shards(f"{scratch}/{{000000..199999}}.tar"))))
    return {"seconds to the first batch": round(time.perf_counter() - start, 2)}


def measure() -> dict[str, Any]:
    shards = corpus("small")
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        return {
            "reading and pairing": reading(shards),
            "order and layout": order_and_layout(shards, Path(scratch)),
            "holding the GIL": time_with_the_gil(),
            "200,000 shards": many_shards(shards, Path(scratch)),
        }


if __name__ == "__main__":
    print(drain(reference_job(ss.shards(corpus("small") * 3).shuffle(1000))))
