"""Shuffle quality, the cost of a resume, and a simulated job of 200,000 shards on 1,024 ranks."""

import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import webdataset

import streamshards as ss
from streamshards.distributed.step_sync import StepSync

from .measuring import FOLDER, corpus, race, ratio, reference_job

SHARDS, RANKS, SAMPLES_A_SHARD = 200_000, 1024, 10_000


def classes_a_batch(samples: Iterable[Any]) -> float:
    labels = [sample["cls"] for sample in samples]
    return round(
        statistics.mean(len(set(labels[n : n + 128])) for n in range(0, len(labels) - 127, 128)), 1
    )


def shuffle_quality(scratch: Path) -> dict[str, Any]:
    figures = {}
    for count, size, buffer in ((32, 5000, 1000), (100, 1000, 1000), (400, 100, 1000)):
        samples = ({"__key__": str(n), "cls": str(n // size)} for n in range(count * size))
        shards = ss.write(samples, scratch / f"classes{count}", shard_samples=size)
        theirs = webdataset.WebDataset(shards, shardshuffle=count, seed=0)
        figures[f"{count} shards of {size}, buffer {buffer}"] = {
            "streamshards": classes_a_batch(ss.shards(shards).shuffle(buffer).loader()),
            "webdataset": classes_a_batch(theirs.shuffle(buffer, initial=buffer)),
        }
    return figures


def resume(scratch: Path) -> dict[str, Any]:
    """16 shards of 4,096 samples, so that all are open and 90% read."""
    samples = (
        {"__key__": s["__key__"], "jpeg": s["jpeg"], "json": s["json"]}
        for s in ss.shards(corpus("small"))
    )
    source = ss.shards(ss.write(samples, scratch / "long") * 16).shuffle(5000)
    with source.batch(128).loader() as loader:
        for _ in itertools.islice(loader, 460):
            pass
        late = loader.state_dict()
    job = reference_job(source)

    def first_batch(state: Any) -> int:
        with job.loader() as loader:
            if state:
                loader.load_state_dict(state)
            return len([next(iter(loader))])

    rates = race({"cold": lambda: first_batch(None), "resumed": lambda: first_batch(late)}, 9)
    return {
        "cold seconds": round(1 / rates["cold"], 2),
        "resumed over cold": ratio(rates, "cold", "resumed"),
    }


def at_scale(scratch: Path) -> dict[str, Any]:
    """One rank really reads; links give its shards one tar. All ranks' states are copies of its."""
    samples = ({"__key__": str(n), "cls": "0"} for n in range(SAMPLES_A_SHARD))
    (tar,) = ss.write(samples, scratch / "one")
    for number in range(SHARDS):
        (scratch / f"{number:06d}.tar").symlink_to(Path(tar).resolve())
    start = time.perf_counter()
    pipeline = ss.shards(f"{scratch}/{{000000..{SHARDS - 1}}}.tar").shuffle(5000).batch(128)
    with pipeline.loader(rank=0, world_size=RANKS) as loader:
        loader.state_dict()
        planned = time.perf_counter() - start
        states = [loader.state_dict() for _ in itertools.islice(loader, 1500)]
    everyone = [{**states[-1], "rank": rank} for rank in range(RANKS)]
    with pipeline.loader(rank=0, world_size=768) as loader:
        start = time.perf_counter()
        loader.load_state_dict(everyone)
        resized = time.perf_counter() - start
        later = [loader.state_dict() for _ in itertools.islice(loader, 500)]
    return {
        "planning seconds": round(planned, 2),
        "largest state, bytes": max(len(json.dumps(state)) for state in states),
        "seconds to resize to 768 ranks": round(resized, 2),
        "largest state after that, bytes": max(len(json.dumps(state)) for state in later),
    }


class CountingStore:
    def __init__(self) -> None:
        self.store = torch.distributed.HashStore()  # type: ignore[attr-defined]
        self.calls = 0

    def __getattr__(self, name: str) -> Any:
        self.calls += name != "timeout"
        return getattr(self.store, name)


def store_traffic(steps: int = 100) -> dict[str, Any]:
    """Ranks take turns in one process, and run out over the last ten steps."""
    store, members = CountingStore(), list(range(RANKS))
    ranks = [StepSync(store, members, rank, "loader", "split") for rank in members]
    calls = [store.calls]
    for step in range(1, steps + 1):
        has_data = [step <= steps - rank % 10 for rank in members]
        for agreement in itertools.compress(ranks, has_data):
            agreement.has_data_for(step)
        assert all(each.anyone_has_data_for(step) for each, has in zip(ranks, has_data) if not has)
        calls.append(store.calls)
    for agreement in ranks:
        agreement.end()
    assert not any(agreement.anyone_has_data_for(steps + 1) for agreement in ranks)
    return {
        "calls a rank and step, with data": (calls[1] - calls[0]) / RANKS,
        "calls a rank and step, over the epoch": round(store.calls / RANKS / steps, 2),
        "keys an epoch": store.store.num_keys(),
    }


def measure() -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        return {
            "classes in a batch of 128": shuffle_quality(Path(scratch)),
            "first batch after a resume at 90%": resume(Path(scratch)),
            "at scale": at_scale(Path(scratch)),
            "store traffic": store_traffic(),
        }
