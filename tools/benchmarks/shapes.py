"""Aspect buckets and packing: their speed, how full rows are, and what a resume costs."""

import functools
import itertools
import json
import math
import os
import statistics
from typing import Any

import numpy as np
import psutil

import streamshards as ss

from .measuring import FOLDER, corpus, drain, race, ratio

SIDE, BATCH, ROW = 512, 32, 2048


def token_shards() -> list[str]:
    """Lengths are log-normal with a sigma of 1, and a mean of an eighth of the row."""
    if not (folder := FOLDER / "tokens").exists():
        lengths = np.random.default_rng(0).lognormal(math.log(ROW / 8) - 0.5, 1, 40_000)
        texts = ({"__key__": str(n), "txt": "x" * math.ceil(x)} for n, x in enumerate(lengths))
        ss.write(texts, folder, shard_samples=5000)
    return [str(url) for url in ss.list_shards(folder)]


def first_batch(pipeline: ss.Pipeline, state: Any) -> int:
    with pipeline.loader() as loader:
        if state:
            loader.load_state_dict(state)
        next(iter(loader))
    return 1


def resume_figures(pipeline: ss.Pipeline) -> dict[str, float]:
    with pipeline.loader() as loader:
        states = [loader.state_dict() for _ in loader]
    spread = [states[len(states) * tenths // 10] for tenths in (2, 3, 5, 7, 8)]
    runners = {
        str(n): functools.partial(first_batch, pipeline, state)
        for n, state in enumerate([None, *spread])
    }
    cold, *resumed = race(runners, rounds=5).values()
    return {
        "largest state, bytes": max(len(json.dumps(state)) for state in states),
        "first batch after a resume over a cold start": round(cold / statistics.median(resumed), 2),
        "the same, at worst": round(cold / min(resumed), 2),
    }


def buckets() -> dict[str, float]:
    shards = corpus("web")
    source, sizes = ss.shards(shards).shuffle(1000), ss.aspect_buckets(SIDE * SIDE)
    pipelines = {
        "fixed": source.decode_image(SIDE).keep("image").batch(BATCH),
        "buckets": source.decode_image(buckets=sizes).batch(BATCH, by="bucket"),
    }
    rates = race({name: functools.partial(drain, each) for name, each in pipelines.items()})
    before = psutil.Process().io_counters().read_chars
    with pipelines["buckets"].loader() as loader:
        areas = [(len(batch["image"]), batch["image"][0, 0].numel()) for batch in loader]
    read = psutil.Process().io_counters().read_chars - before
    counts, pixels = zip(*areas)
    return {
        "speed over a fixed size": ratio(rates, "buckets", "fixed"),
        "mean area over the fixed size's": round(np.average(pixels, weights=counts) / SIDE**2, 3),
        "bytes read over the shards' size": round(read / sum(map(os.path.getsize, shards)), 3),
        **resume_figures(pipelines["buckets"]),
    }


def packing() -> dict[str, float]:
    tokens = ss.shards(token_shards()).shuffle(1000).alt_text()
    rows = tokens.tokenize("bytes", length=ROW, pad="longest").pack(ROW).batch(8)
    with rows.loader() as loader:
        segments = itertools.chain.from_iterable(batch["segment_ids"] for batch in loader)
        full = statistics.mean(float(row.bool().float().mean()) for row in segments)
    return {"share of the rows that is filled": round(full, 4), **resume_figures(rows)}


def measure() -> dict[str, Any]:
    return {"buckets": buckets(), "packing": packing()}
