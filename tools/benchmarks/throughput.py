"""The reference job beside the peers. Starting workers and one whole epoch are timed."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import streamshards as ss

from . import peers
from .measuring import SAMPLES_A_SHARD, corpus, drain, race, ratio, reference_job


def runners(shards: list[str], *names: str) -> dict[str, Callable[[], int]]:
    def checked(run: Callable[[], int]) -> int:
        delivered = run()
        assert delivered == len(shards) * SAMPLES_A_SHARD
        return delivered

    def peer(loader: Callable[[list[str]], peers.Batches]) -> int:
        return sum(len(batch[0]) for batch in loader(shards))

    others = {**peers.STOCK, "webdataset_tuned": peers.webdataset_tuned}
    runs = {name: functools.partial(peer, loader) for name, loader in others.items()}
    runs["streamshards"] = functools.partial(drain, reference_job(ss.shards(shards)))
    runs["streamshards_fast"] = functools.partial(
        drain, reference_job(ss.shards(shards), fast=True)
    )
    return {name: functools.partial(checked, runs[name]) for name in names}


def on(kind: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    names = (*peers.STOCK, "webdataset_tuned", "streamshards", "streamshards_fast")
    race(runners(corpus("small")[:2], *names), rounds=1)
    rates = race(runners(corpus(kind), *names))
    best = max(peers.STOCK, key=rates.__getitem__)
    return {
        "samples/s": rates,
        "over webdataset": ratio(rates, "streamshards", "webdataset"),
        "over the best stock peer": ratio(rates, "streamshards", best),
        "over tuned webdataset": ratio(rates, "streamshards", "webdataset_tuned"),
        "fast=True over the best stock peer": ratio(rates, "streamshards_fast", best),
    }


PARTS = {kind: functools.partial(on, kind) for kind in ("small", "web")}
