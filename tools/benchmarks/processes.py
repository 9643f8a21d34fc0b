"""Child processes against threads, where Python code holds the GIL."""

import functools
import time
from collections.abc import Callable, Iterator
from statistics import median, quantiles
from typing import Any

import streamshards as ss

from .measuring import CORES, corpus, drain, race, ratio, reference_job

_STEPS_FETCHED_AHEAD = 6  # at most, so later steps cannot live on a full queue


def spin(turns: int) -> int:
    total = 0
    for number in range(turns):
        total += number & 3
    return total


def busy_loop(shards: list[str]) -> dict[str, Any]:
    """Each step is pure Python, and lasts twice as long as one core needs for a batch."""
    pipeline = reference_job(ss.shards(shards).repeat())
    step_seconds = 2 * 128 / race({"one": lambda: drain(pipeline.take(4), workers=1)})["one"]
    turns = int(step_seconds * race({"spin": lambda: spin(10**6) and 10**6})["spin"])

    def seconds_a_step(fetch: Callable[[], Any], steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            fetch()
            spin(turns)
        return (time.perf_counter() - start) / steps

    def shares(batches: Iterator[Any]) -> tuple[float, float]:
        """The time lost against steps on either side with the loader idle, and the time stopped."""
        before = seconds_a_step(lambda: None, 2)
        seconds_a_step(batches.__next__, _STEPS_FETCHED_AHEAD)
        start = time.thread_time()
        fed = seconds_a_step(batches.__next__, 4)
        running = (time.thread_time() - start) / 4
        time.sleep(_STEPS_FETCHED_AHEAD * step_seconds / 2)
        return 1 - (before + seconds_a_step(lambda: None, 2)) / 2 / fed, 1 - running / fed

    figures, spare = {}, max(1, CORES - 1)
    layouts = {f"{name}={spare}": {name: spare} for name in ("processes", "workers")}
    for name, options in {"default": {}, **layouts}.items():
        with pipeline.loader(**options) as loader:
            next(batches := iter(loader))
            time.sleep(_STEPS_FETCHED_AHEAD * step_seconds)
            lost, stopped = zip(*(shares(batches) for _ in range(15)))
        figures[name] = {
            "lost": round(median(lost), 3),
            "lost, quartiles": [round(each, 3) for each in quantiles(lost)[::2]],
            "stopped": round(median(stopped), 3),
        }
    return figures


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
