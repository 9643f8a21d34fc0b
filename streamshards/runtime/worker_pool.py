"""Runs segments in the pool and takes their results in order."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace

import torch

from ..core.concurrency import Background, CancelScope
from ..core.global_generators import borrowed_globals
from ..core.item import Chunk
from ..core.node import CHUNK_ITEMS, Chunks, Node, StreamContext, Wrapper, opened, unknown_length
from ..core.position import State
from ..distributed.devices import pick_device
from .fused import FusedStages, Timings
from .processes import SLOTS_A_CHILD, Children
from .stats import StageStats, Stats
from .threads import PoolTask, ThreadPool, keep_torch_to_this_thread

# Long enough to hide the cost of a hand-over, short enough to share out the end of an epoch.
# A hand-over to a child costs about twice as much.
_TASK_SECONDS, _CHILD_TASK_SECONDS = 0.05, 0.1


class WorkerPool:
    """What the segments of one loader share."""

    def __init__(self, workers: int, processes: int, stats: Stats) -> None:
        self.workers, self.stats = processes or workers, stats
        self.pool = ThreadPool(SLOTS_A_CHILD * processes or workers)
        self.segments: list[FusedStages] = []
        self.devices: dict[str, torch.device] = {}
        self.task_seconds = _CHILD_TASK_SECONDS if processes else _TASK_SECONDS
        self._processes = processes
        self._children: Children | None = None
        stats.workers = self.workers

    def prepare(self, targets: list[str]) -> None:
        """Called in the caller's thread, before the pass has threads of its own."""
        self.devices.update({target: pick_device(target) for target in targets})
        if self._processes and not (self._children and self._children.all_alive()):
            self.close()
            self._children = Children(self._processes, self.segments)

    def run(self, segment: FusedStages, chunk: Chunk) -> Timings:
        # Built-in work on whole batches is quicker than the copy to a child would be.
        if self._children and (segment.runs_user_code or not segment.batched):
            return self._children.run(segment, chunk)
        return segment.run(chunk)

    def close(self) -> None:
        children, self._children = self._children, None
        if children:
            children.close()


class FusedNode(Wrapper):
    def __init__(
        self, upstream: Node, segment: FusedStages, executor: WorkerPool, feeder: StageStats
    ) -> None:
        super().__init__(upstream)
        self._segment, self._executor, self._feeder = segment, executor, feeder
        self._task_size = 1
        self._seconds_each = 0.0

    def open(self, context: StreamContext, state: State) -> Chunks:
        segment = self._segment
        if not self._executor.workers or segment.on_device or segment.only_stacks:
            return self._in_this_thread(context, state)
        for _, _, stats in segment.stages:
            stats.parallel = True
        return self._in_the_pool(context, state)

    def length(self, context: StreamContext) -> float:
        length = self.upstream.length(context)
        for stage, _, _ in self._segment.stages:
            if stage.drops and length < math.inf:
                promise = " (unless it has may_drop=False)" if stage.name != "filter" else ""
                name = "filter" if stage.name == "filter" else "map"
                raise unknown_length(f"{name}() may drop items, whatever their counts{promise}")
        return length

    def _in_this_thread(self, context: StreamContext, state: State) -> Chunks:
        segment = self._segment
        seed_globals = not self._executor.workers and segment.runs_user_code
        with opened(self.upstream, context, state) as chunks:
            for chunk in _merged(chunks) if segment.decodes_on_device else chunks:
                for part in [chunk] if segment.on_device else self._parts(chunk):
                    with borrowed_globals() if seed_globals else contextlib.nullcontext():
                        self._record(segment.run(part, seed_globals))
                    yield part

    def _in_the_pool(self, context: StreamContext, state: State) -> Chunks:
        executor, segment = self._executor, self._segment

        def submit(
            put: Callable[[PoolTask], None], scope: CancelScope
        ) -> Generator[PoolTask, None, None]:
            keep_torch_to_this_thread()
            with opened(self.upstream, replace(context, scope=scope), state) as chunks:
                for chunk in chunks:
                    for part in self._parts(chunk):
                        put(task := PoolTask(functools.partial(work, part), scope))
                        yield task

        def work(part: Chunk) -> tuple[Chunk, Timings]:
            return part, executor.run(segment, part)

        def blocked(seconds: float) -> None:
            self._feeder.blocked += seconds

        ahead = executor.workers + (0 if segment.batched else executor.pool.size + 1)
        with executor.pool.held() as put:
            tasks = Background(
                functools.partial(submit, put), ahead, context.scope, "feed", blocked
            )
            with contextlib.closing(tasks):
                start = time.perf_counter()
                for task in tasks:
                    segment.stages[0][2].starved += time.perf_counter() - start
                    chunk, timings = task.result(context.scope)
                    self._record(timings)
                    del task
                    yield chunk
                    start = time.perf_counter()

    def _parts(self, chunk: Chunk) -> Iterator[Chunk]:
        """Sized by the time that items have taken so far. No result depends on it."""
        while chunk:
            count = 1 if self._segment.batched else math.ceil(len(chunk) / self._task_size)
            size = math.ceil(len(chunk) / count)
            yield chunk[:size]
            chunk = chunk[size:]

    def _record(self, timings: Timings) -> None:
        self._segment.record(timings)
        if timings and timings[0][0]:
            each = sum(seconds for _, seconds in timings) / timings[0][0]
            self._seconds_each += (each - self._seconds_each) / (4 if self._seconds_each else 1)
            fitting = int(self._executor.task_seconds / max(self._seconds_each, 1e-9))
            self._task_size = max(1, min(fitting, 2 * self._task_size, CHUNK_ITEMS))


def _merged(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """A device wants many samples in one call."""
    merged: Chunk = []
    for chunk in chunks:
        merged += chunk
        if len(merged) >= CHUNK_ITEMS or (merged and merged[-1].boundary):
            yield merged
            merged = []
    yield merged
