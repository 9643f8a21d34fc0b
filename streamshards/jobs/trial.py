"""Tries a job's function on its first samples, and writes nothing."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

from ..core.masking import mask
from ..core.seeds import stable_hash
from .calls import COUNT, call, first_of, keys_of
from .job_input import JobInput
from .slots import Slots
from .summary import Summary


def try_out(
    fn: Callable[[Any], Any], job_input: JobInput, limit: int, seed: int, concurrency: int
) -> Summary:
    summary, left, start = Summary(), limit, time.perf_counter()

    def run(batch: Any, rows: list[dict[str, Any]], shard_seed: int) -> None:
        if isinstance(batch, dict):
            batch["__seed__"] = shard_seed
        results = call(fn, batch, shard_seed if concurrency == 1 else None)
        for row in rows:
            key = row["__key__"]
            row |= results.rows.get(key) or {}
            row |= (
                {"__skipped__": ": ".join(results.skipped[key])} if key in results.skipped else {}
            )

    slots = Slots(concurrency)
    loader = job_input.loader(job_input.tasks, lambda _: lambda entry: True)
    with contextlib.closing(slots), loader:
        for task, (shard, batches) in zip(job_input.tasks, loader.by_shard()):
            for batch in batches:
                batch = first_of(batch, left)
                rows = [{"__key__": key, "__url__": mask(task.url)} for key in keys_of(batch)]
                summary.tried += rows
                slots.run(functools.partial(run, batch, rows, stable_hash(seed, task.name)))
                if not (left := left - len(rows)):
                    break
            for skip in shard.skipped:
                if skip.key is None:
                    summary.failed[skip.url] = skip.reason
                elif len(summary.tried) < 2 * limit:
                    row = {"__key__": skip.key, "__url__": skip.url}
                    summary.tried.append(row | {"__skipped__": f"{skip.stage}: {skip.reason}"})
            if not left:
                break
        slots.wait(lambda: False)
    for row in summary.tried:
        summary.counts.update(row.pop(COUNT, ()))
    summary.skipped = sum("__skipped__" in row for row in summary.tried)
    summary.rows, summary.seconds = (
        len(summary.tried) - summary.skipped,
        time.perf_counter() - start,
    )
    return summary
