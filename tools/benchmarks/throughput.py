"""The reference job beside the peers. Starting workers and one whole epoch are timed."""

import functools
from typing import Any

import torch

import streamshards as ss

from . import peers
from .measuring import Runner, corpus, drain, race, ratio, reference_job, shards_to_race


def runners(shards: list[str], *names: str) -> dict[str, Runner]:
    others = {**peers.STOCK, "webdataset_tuned": peers.webdataset_tuned}
    runs = {name: functools.partial(peers.sizes, each, shards) for name, each in others.items()}
    for name, fast in {"streamshards": False, "streamshards_fast": True}.items():
        runs[name] = functools.partial(drain, reference_job(ss.shards(shards), fast=fast))
    return {name: runs[name] for name in names}


def on(kind: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    names = (*peers.STOCK, "webdataset_tuned", "streamshards", "streamshards_fast")
    race(runners(corpus("small")[:2], *names), rounds=1)
    rates = race(runners(shards_to_race(kind), *names))
    best = max(peers.STOCK, key=rates.__getitem__)
    return {
        "samples/s": rates,
        "over webdataset": ratio(rates, "streamshards", "webdataset"),
        "over the best stock peer": ratio(rates, "streamshards", best),
        "over tuned webdataset": ratio(rates, "streamshards", "webdataset_tuned"),
        "fast=True over the best stock peer": ratio(rates, "streamshards_fast", best),
    }


PARTS = {kind: functools.partial(on, kind) for kind in ("small", "web")}
