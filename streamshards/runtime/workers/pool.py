"""Runs fused stages in the pool and takes their results in order."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import torch

from ...contracts.address import Address
from ...contracts.item import Chunk, Item
from ...contracts.node import (
    CHUNK_ITEMS,
    Chunks,
    Node,
    StreamContext,
    Wrapper,
    chunked_by_samples,
    one_value_each,
    opened,
    unknown_length,
)
from ...contracts.position import State
from ...contracts.stats import Stats
from ...core.concurrency import Background, CancelScope
from ...core.global_generators import borrowed_globals
from ...distributed.devices import pick_device
from .fused import FusedStages, Timings
from .processes import SLOTS_A_CHILD, Children
from .threads import PoolTask, ThreadPool, keep_torch_to_this_thread

# Long enough to hide the cost of a hand-over, short enough to share out the end of an epoch.
_TASK_SECONDS = 0.1
# Seconds an item. Quicker work is all Python, and more threads would only fight for the GIL.
_WORTH_A_THREAD = 20e-6
_OpenInput: TypeAlias = Callable[[StreamContext], contextlib.closing[Chunks]]


class WorkerPool:
    """What the fused stages of one loader share."""

    def __init__(self, workers: int, processes: int, stats: Stats) -> None:
        self.workers, self.stats = processes or workers, stats
        self.threads = ThreadPool(SLOTS_A_CHILD * processes or workers)
        self.all_fused: list[FusedStages] = []
        self.devices: dict[str, torch.device] = {}
        self.least_to_share = 0 if processes else _WORTH_A_THREAD
        self._processes = processes
        self._children: Children | None = None
        stats.workers = self.workers

    def prepare(self, targets: list[str], workers: int) -> None:
        """Called in the caller's thread, before the pass has threads of its own."""
        if not self._processes:
            self.workers = self.stats.workers = self.threads.size = workers
        self.devices.update({target: pick_device(target) for target in targets})
        if self._processes and not (self._children and self._children.all_alive()):
            self.close()
            self._children = Children(self._processes, self.all_fused)

    def run(self, fused: FusedStages, chunk: Chunk) -> Timings:
        # Built-in work on whole batches is quicker than the copy to a child would be.
        if self._children and (fused.runs_user_code or not fused.batched):
            return self._children.run(fused, chunk)
        return fused.run(chunk)

    @property
    def has_bulky_stage(self) -> bool:
        return any(map(_is_bulky, self.all_fused))

    def warn_of_stages_that_kept_nothing(self) -> None:
        for fused in self.all_fused:
            for step in fused.stages:
                step.warn_if_nothing_is_kept()

    def close(self) -> None:
        children, self._children = self._children, None
        if children:
            children.close()


class FusedNode(Wrapper):
    def __init__(self, upstream: Node, fused: FusedStages, pool: WorkerPool) -> None:
        super().__init__(upstream)
        pool.all_fused.append(fused)
        self._fused, self._pool, self._feeder = fused, pool, pool.stats.stages[-1]
        self._task_size = 1
        self._seconds_each = 0.0

    def open(self, context: StreamContext, state: State) -> Chunks:
        return self._run(context, lambda inner: opened(self.upstream, inner, state))

    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        items = self.upstream.fetch(context, addresses)
        chunks = self._run(context, lambda _: contextlib.closing(chunked_by_samples(items)))
        return list(itertools.chain.from_iterable(chunks))

    def _run(self, context: StreamContext, open_input: _OpenInput) -> Chunks:
        fused = self._fused
        if not self._pool.workers or fused.on_device or fused.only_stacks:
            return self._in_this_thread(context, open_input)
        for step in fused.stages:
            step.stats.parallel = True
        return self._in_the_pool(context, open_input)

    def length(self, context: StreamContext) -> float:
        length = self.upstream.length(context)
        for stage in (step.stage for step in self._fused.stages):
            if stage.drops and length < math.inf:
                name = stage.name if stage.name in ("filter", "join") else "map"
                promise = " (unless it has may_drop=False)" if name == "map" else ""
                raise unknown_length(f"{name}() may drop items, whatever their counts{promise}")
        return length

    def _in_this_thread(self, context: StreamContext, open_input: _OpenInput) -> Chunks:
        fused = self._fused
        seed_globals = not self._pool.workers and fused.runs_user_code
        with open_input(context) as chunks:
            for part in self._tasks(chunks):
                with borrowed_globals() if seed_globals else contextlib.nullcontext():
                    self._record(fused.run(part, seed_globals))
                fused.clear_errors_of_dropped(part)
                yield part

    def _in_the_pool(self, context: StreamContext, open_input: _OpenInput) -> Chunks:
        pool, fused = self._pool, self._fused

        def submit(
            put: Callable[[PoolTask], None], scope: CancelScope
        ) -> Generator[PoolTask, None, None]:
            keep_torch_to_this_thread()
            with open_input(replace(context, scope=scope)) as chunks:
                for part in self._tasks(chunks):
                    task = PoolTask(functools.partial(work, part), scope)
                    task.run() if self._is_quick else put(task)
                    yield task

        def work(part: Chunk) -> tuple[Chunk, Timings]:
            timings = pool.run(fused, part)
            fused.clear_errors_of_dropped(part)
            return part, timings

        def blocked(seconds: float) -> None:
            self._feeder.blocked += seconds

        ahead = pool.workers + (0 if fused.batched or _is_bulky(fused) else pool.threads.size + 1)
        with pool.threads.held() as put:
            tasks = Background(
                functools.partial(submit, put), ahead, context.scope, "feed", blocked
            )
            with contextlib.closing(tasks):
                start = time.perf_counter()
                for task in tasks:
                    fused.stages[0].stats.starved += time.perf_counter() - start
                    chunk, timings = task.result(context.scope)
                    self._record(timings)
                    tasks.capacity = 1 if self._is_quick else ahead
                    del task
                    yield chunk
                    start = time.perf_counter()

    @property
    def _is_quick(self) -> bool:
        """Then the reading thread does the work, while the samples are in its core's cache."""
        return 0 < self._seconds_each < self._pool.least_to_share

    def _tasks(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Sized by the time that items have taken so far. No result depends on it."""
        fused, wanted = self._fused, self._fused.items_at_once
        if fused.decodes_on_device:  # a device wants many samples in one call
            yield from _regrouped(chunks, lambda: max(wanted, CHUNK_ITEMS))
        elif fused.on_device or _is_bulky(fused):  # where memory is scarce
            yield from _regrouped(chunks, lambda: wanted) if wanted > 1 else one_value_each(chunks)
        elif wanted > 1:
            yield from _regrouped(chunks, lambda: wanted * max(1, self._task_size // wanted))
        else:
            for chunk in chunks:
                while chunk:
                    count = 1 if fused.batched else math.ceil(len(chunk) / self._task_size)
                    size = math.ceil(len(chunk) / count)
                    yield chunk[:size]
                    chunk = chunk[size:]

    def _record(self, timings: Timings) -> None:
        self._fused.record(timings)
        if timings and timings[0].items:
            each = sum(timing.seconds for timing in timings) / timings[0].items
            self._seconds_each += (each - self._seconds_each) / (4 if self._seconds_each else 1)
            fitting = int(_TASK_SECONDS / max(self._seconds_each, 1e-9))
            self._task_size = max(1, min(fitting, 2 * self._task_size, CHUNK_ITEMS))


def _is_bulky(fused: FusedStages) -> bool:
    return any(step.stage.is_bulky for step in fused.stages)


def _regrouped(chunks: Iterator[Chunk], size: Callable[[], int]) -> Iterator[Chunk]:
    group: Chunk = []
    for item in itertools.chain.from_iterable(chunks):
        group.append(item)
        if item.boundary or len(group) >= size():
            yield group
            group = []
    yield group
