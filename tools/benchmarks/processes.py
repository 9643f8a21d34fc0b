"""Child processes against threads, where Python code holds the GIL."""

import functools
import os
import time
from typing import Any

import streamshards as ss

from .measuring import corpus, drain, race, ratio, reference_job

CORES = len(os.sched_getaffinity(0))


def spin(turns: int) -> int:
    total = 0
    for number in range(turns):
        total += number & 3
    return total


def busy_loop(shards: list[str]) -> dict[str, Any]:
    """Each step is pure Python, and lasts twice as long as one core needs for a batch."""
    pipeline, steps = reference_job(ss.shards(shards).repeat()), 8
    step_seconds = 2 * 128 / race({"one": lambda: drain(pipeline.take(4), workers=1)})["one"]
    turns = int(step_seconds * race({"spin": lambda: spin(10**6) and 10**6})["spin"])

    def alone() -> float:
        start = time.perf_counter()
        for _ in range(steps):
            spin(turns)
        return time.perf_counter() - start

    def fed(**options: Any) -> float:
        with pipeline.loader(**options) as loader:
            batches = iter(loader)
            for _ in range(3):
                next(batches)
            start = time.perf_counter()
            for _ in range(steps):
                spin(turns)
                next(batches)
            return time.perf_counter() - start

    spare = max(1, CORES - 1)
    rounds = [(alone(), fed(processes=spare), fed(workers=spare)) for _ in range(7)]
    return {
        name: round(sorted(1 - times[0] / times[column] for times in rounds)[3], 3)
        for column, name in ((1, "share lost with processes"), (2, "share lost with threads"))
    }


def python_map(shards: list[str]) -> dict[str, Any]:
    pipeline = ss.shards(shards[:2]).map(lambda sample: spin(60_000))
    layouts = {"1 process": {"processes": 1}, "all cores": {"processes": CORES}, "threads": {}}
    rates = race(
        {name: functools.partial(drain, pipeline, **each) for name, each in layouts.items()}, 5
    )
    return {name: ratio(rates, name, "1 process") for name in ("all cores", "threads")}


def measure() -> dict[str, Any]:
    shards = corpus("small")
    return {"cores": CORES, "busy loop": busy_loop(shards), "Python map": python_map(shards)}
