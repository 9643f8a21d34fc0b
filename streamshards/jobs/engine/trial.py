"""Tries a job's function on its first samples, and keeps the results in memory."""

import contextlib
import time
from typing import Any

from ...api.pipeline import Pipeline
from ...core.masking import mask
from ...sources.job_shards import JobShard
from ...sources.parts.seeking import Entry
from ..job_input import JobInput
from .calls import COUNT, Caller, keys_of
from .options import RunOptions
from .sinks import Outcome, ShardWriter
from .summary import JobError, Summary
from .worker import Worker


class _TriedShard(ShardWriter):
    def __init__(self, shard: JobShard, call: Caller) -> None:
        super().__init__(shard)
        self._call, self.rows = call, list[dict[str, Any]]()
        self._places: dict[str, int] = {}

    def wants(self, entry: Entry) -> bool:
        self._places.setdefault(entry.key, len(self._places))
        return True

    def add(self, batch: Any) -> None:
        rows = [{"__key__": key, "__url__": mask(self.shard.url)} for key in keys_of(batch)]
        self.rows += rows
        results = self._call(batch, self.shard.name)
        for row in rows:
            skip = results.skipped.get(row["__key__"])
            row |= {"__skipped__": ": ".join(skip)} if skip else results.rows[row["__key__"]]

    def finish(self) -> Outcome:
        self.rows.sort(key=lambda row: self._places.get(row["__key__"], 0))
        return Outcome(self.shard)


def try_job(batches: Pipeline, call: Caller, options: RunOptions) -> Summary:
    job_input, summary = JobInput(batches), Summary()
    tried: dict[JobShard, _TriedShard] = {}
    with contextlib.closing(call.function):
        call.function.load()
        start, call.has_worked = time.perf_counter(), True
        worker = Worker(
            job_input,
            options,
            job_input.shards,
            lambda x: tried.setdefault(x, _TriedShard(x, call)),
        )
        read = {outcome.shard for outcome in worker.outcomes()}
    for writer in (tried[shard] for shard in job_input.shards if shard in read):
        summary.tried += writer.rows
        summary.removed.update(writer.reading.removed)
        for skip in writer.reading.skipped:
            if skip.key is None:
                summary.failed[skip.url] = skip.reason
            elif len(summary.tried) < 2 * (options.limit or 0):
                row = {"__key__": skip.key, "__url__": skip.url}
                summary.tried.append(row | {"__skipped__": f"{skip.stage}: {skip.reason}"})
    for row in summary.tried:
        summary.counts.update(row.pop(COUNT, ()))
    summary.skipped = sum("__skipped__" in row for row in summary.tried)
    summary.rows = len(summary.tried) - summary.skipped
    summary.seconds = time.perf_counter() - start
    if summary.failed:
        raise JobError(summary)
    return summary
