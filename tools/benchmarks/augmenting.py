"""The reference job with a random resized crop and a flip, beside the peers."""

import functools
from typing import Any

import torch

import streamshards as ss

from . import peers
from .measuring import corpus, drain, race, ratio, reference_job, shards_to_race


def rates_on(shards: list[str], rounds: int) -> dict[str, float]:
    others = peers.AUGMENTING
    runs = {name: functools.partial(peers.sizes, each, shards) for name, each in others.items()}
    for name, fast in {"streamshards": False, "streamshards_fast": True}.items():
        job = reference_job(ss.shards(shards), crop="random", flip=True, fast=fast)
        runs[name] = functools.partial(drain, job)
    return race(runs, rounds)


def on(kind: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    rates_on(corpus("small")[:2], rounds=1)
    rates = rates_on(shards_to_race(kind), rounds=2)
    best = max(peers.AUGMENTING, key=rates.__getitem__)
    return {
        "samples/s": rates,
        "over the best stock peer": ratio(rates, "streamshards", best),
        "fast=True over the best stock peer": ratio(rates, "streamshards_fast", best),
    }


PARTS = {kind: functools.partial(on, kind) for kind in ("small", "web")}
