"""The reference job beside the peers. Starting workers and one whole epoch are timed."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import streamshards as ss

from . import peers
from .measuring import SAMPLES_A_SHARD, corpus, drain, race, ratio, reference_job


def _runners(shards: list[str]) -> dict[str, Callable[[], int]]:
    def checked(run: Callable[[], int]) -> int:
        delivered = run()
        assert delivered == len(shards) * SAMPLES_A_SHARD
        return delivered

    def peer(loader: Callable[[list[str]], peers.Batches]) -> int:
        return sum(len(batch[0]) for batch in loader(shards))

    others = {**peers.STOCK, "webdataset_tuned": peers.webdataset_tuned}
    runs = {name: functools.partial(peer, loader) for name, loader in others.items()}
    for name, fast in (("streamshards", False), ("streamshards_fast", True)):
        runs[name] = functools.partial(drain, reference_job(ss.shards(shards), fast=fast))
    return {name: functools.partial(checked, run) for name, run in runs.items()}


def measure() -> dict[str, Any]:
    torch.set_num_threads(1)
    figures = {}
    for kind in ("small", "web"):
        race(_runners(corpus("small")[:2]), rounds=1)
        rates = race(_runners(corpus(kind)))
        best = max(peers.STOCK, key=rates.__getitem__)
        figures[kind] = {
            "samples/s": rates,
            "over webdataset": ratio(rates, "streamshards", "webdataset"),
            "over the best stock peer": ratio(rates, "streamshards", best),
            "fast over the best stock peer": ratio(rates, "streamshards_fast", best),
            "over tuned webdataset": ratio(rates, "streamshards", "webdataset_tuned"),
        }
    return figures
