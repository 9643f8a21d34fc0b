"""What the loader costs beside decoding."""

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
            "200,000 shards": many_shards(shards, Path(scratch)),
        }
