"""Pipelines whose order has been corrected since the first release.

Run with that release installed, in an empty folder, this prints golden/orders-v1.json.
"""

import json
from pathlib import Path

from helpers import save

import streamshards as ss


def make_data():
    for name, size in (("a", 9), ("b", 3)):
        save(Path(f"{name}.tar"), [(f"{name}{n}.txt", b"x") for n in range(size)])
    unsorted = [(f"{n * 7 % 20 // 2}.{'ab'[n * 7 % 2]}", b"x") for n in range(20)]
    save(Path("unsorted.tar"), unsorted)


def drawing(pipeline):
    return pipeline.map(lambda sample, rng: (sample["__key__"], int(rng.integers(99))), rng=True)


CASES = {
    "mix": lambda: (
        drawing(ss.mix([ss.shards("a.tar"), ss.shards("b.tar")], weights=[1, 4]).shuffle(4)),
        {"epoch_samples": 20},
    ),
    "listed twice": lambda: (drawing(ss.shards(["b.tar", "b.tar"])), {}),
    "unsorted": lambda: (
        drawing(ss.shards("unsorted.tar", require=["a", "b"])),
        {"rank": 0, "world_size": 2},
    ),
}


def trace(samples):
    return [f"{key} {draw}" for key, draw in samples]


if __name__ == "__main__":
    make_data()
    golden = {}
    for name, case in CASES.items():
        pipeline, options = case()
        with pipeline.loader(**options) as loader:
            next(samples := iter(loader))
            golden[name] = {"state": loader.state_dict(), "rest": trace(samples) + trace(loader)}
    print(json.dumps(golden))
