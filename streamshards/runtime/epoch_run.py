"""One pass as the consumer sees it: errors judged, the position kept, ranks kept even."""

import contextlib
import copy
import functools
import warnings
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..contracts.item import Item
from ..contracts.node import StreamContext
from ..core.concurrency import Cancelled
from ..core.errors import ShardError, Skip, StreamShardsError
from ..distributed.ranks import warn_of_unsplit_tasks
from ..distributed.step_sync import StepSync
from .engine import Engine
from .fillers import fillers
from .lanes import LaneStart, next_lane
from .policy import log_total
from .prefetch import Prefetch
from .state import LaneProgress, Progress
from .validity import UNMARKED, mark_filler, mark_real


@dataclass
class Shard:
    """`complete` turns true once its batches are exhausted, unless the shard was broken."""

    url: str
    complete: bool = False
    skipped: list[Skip] = field(default_factory=list)
    removed: Counter[str] = field(default_factory=Counter)


class _Lane:
    """`seen` and `skipped` run ahead of the `progress` while earlier samples are held back."""

    def __init__(self, progress: LaneProgress) -> None:
        self.progress, self.seen, self.skipped = progress, progress.seen, progress.skipped
        self.broken: set[str] = set()
        self.fillers: Generator[Item, None, None] | None = None
        self.filler_stream: Prefetch | None = None


class EpochRun:
    """Making one cancels the last. It keeps `progress` at what has been delivered."""

    def __init__(self, engine: Engine, progress: Progress) -> None:
        self._engine, self._progress = engine, progress
        self._stream, engine.kept_stream = engine.kept_stream, None
        self._contexts: list[StreamContext] = []
        self._lanes: list[_Lane] = []
        self._sync: StepSync | None = None
        self._steps = self._boundaries = 0
        self._cancelled = self._pads = False
        self._batched = engine.recipe.is_batched
        self._last: Any = None  # to pad with, if the data cannot be read again
        engine.cancel()
        self._withdraw = engine.running.register(self._cancel)

    def values(self) -> Generator[Any, None, None]:
        engine, resumed = self._engine, self._progress.restored
        with self._running():
            self._pads = engine.pads
            if self._pads and engine.ranks.world_size > 1:
                self._sync = self._sync_steps()
            yield from self._up_to_boundary(self._open(pad=self._pads))
            if not resumed:  # for the rest of an epoch may well be all dropped
                engine.pool.warn_of_stages_that_kept_nothing()
            if self._pads:
                yield from self._padding_at_the_end()
            if (skipped := self._skipped) and not self._steps and not resumed:
                raise engine.policy.nothing_left(skipped)
            if engine.options.epoch_samples:
                engine.kept_stream, self._stream = self._stream, None

    def by_shard(self, urls: Iterable[str]) -> Generator[tuple[Shard, Iterator[Any]], None, None]:
        with self._running():
            stream = self._open(by_shard=True)
            for shard in map(Shard, urls):
                self._boundaries = 0
                # Closed before the next, so that it can never give another shard's batches.
                with contextlib.closing(self._up_to_boundary(stream, shard)) as batches:
                    yield shard, batches
                for _ in self._up_to_boundary(stream):  # what the consumer left of the shard
                    pass
                if not self._boundaries:
                    break

    @property
    def _skipped(self) -> int:
        return sum(lane.skipped for lane in self._lanes)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self._check_not_cancelled()
        self._progress.restored = False
        self._engine.begin(self._progress)
        self._contexts = self._engine.contexts(self._progress.epoch)
        self._lanes = [_Lane(self._progress.lanes[n]) for n in range(len(self._contexts))]
        self._engine.stats.time_pass(running=True)
        try:
            yield
            self._check_not_cancelled()
        finally:
            log_total(self._skipped, sum(lane.seen for lane in self._lanes))
            if not self._cancelled:
                self._withdraw()
                self._stop()

    def _open(self, pad: bool = False, by_shard: bool = False) -> Prefetch:
        engine = self._engine
        if self._stream is None:
            warn_of_unsplit_tasks(engine.options.rank, engine.options.world_size)
            engine.warn_of_fixed_shares()
            engine.pool.prepare(engine.recipe.targets, engine.workers())
            starts = [
                LaneStart(
                    replace(context, pad=pad, by_shard=by_shard),
                    lane.progress.position.dump(),
                    lane.progress.steps,
                )
                for context, lane in zip(self._contexts, self._lanes)
            ]
            self._stream = engine.open_stream(starts)
        return self._stream

    def _up_to_boundary(
        self, stream: Prefetch, shard: Shard | None = None
    ) -> Generator[Any, None, None]:
        lanes, stats, broken = self._lanes, self._engine.stats, False
        while self._boundaries < len(lanes) and (stream.pending or self._refill(stream)):
            item = stream.pending.pop()
            lane = lanes[item.lane]
            # A lane whose turn comes before this one's has ended.
            while self._pads and item.value is not None and self._next_lane() != item.lane:
                yield self._padding(is_needed=True)
                self._check_not_cancelled()
            lane.seen += item.count
            if item.error:
                record = self._judge(item, lane)
                broken |= isinstance(item.error, ShardError)
                if shard:
                    shard.skipped.append(record)
            if item.position is not None:
                progress = lane.progress
                progress.position = item.position
                progress.seen, progress.skipped = lane.seen, lane.skipped
            if item.value is not None:
                stats.delivered += item.count
                if self._pads:
                    if not mark_real(item, self._batched) and stats.padded_rows:
                        warnings.warn(UNMARKED, stacklevel=1)
                    if isinstance(item.value, dict):
                        self._last = copy.copy(item.value)
                self._count_step(lane, is_needed=True)
                value, item.value = item.value, None
                yield value
                del value
            elif item.boundary:
                self._boundaries += 1
            elif not item.error:
                stats.filtered += item.count
                if item.removed_by:
                    stats.removed[item.removed_by] += item.count
                    if shard:
                        shard.removed[item.removed_by] += item.count
        if shard:
            shard.complete = bool(self._boundaries) and not broken

    def _judge(self, item: Item, lane: _Lane) -> Skip:
        assert item.error
        policy = self._engine.policy
        record = policy.skip(item.error, lane.skipped + 1, lane.seen)
        lane.skipped += 1
        if isinstance(item.error, ShardError):
            lane.broken.add(item.url)
            policy.check_broken(len(lane.broken), self._engine.parts_a_lane, item.error)
        return record

    def _refill(self, stream: Prefetch) -> bool:
        self._check_not_cancelled()
        for lane in self._lanes:
            lane.progress.position.settle()
        try:
            return stream.refill()
        except Cancelled:
            raise _cancelled() from None

    def _count_step(self, lane: _Lane, is_needed: bool) -> None:
        """The other ranks must keep up with a step that `is_needed`."""
        self._steps += 1
        self._engine.stats.steps += 1
        lane.progress.steps += 1
        if self._sync and is_needed:
            self._sync.has_data_for(self._steps)

    def _next_lane(self) -> int:
        return next_lane([lane.progress.steps for lane in self._lanes], range(len(self._lanes)))

    def _padding_at_the_end(self) -> Generator[Any, None, None]:
        """Until this rank's lanes are level, and then for as long as any rank goes on."""
        while len({lane.progress.steps for lane in self._lanes}) > 1:
            yield self._padding(is_needed=True)
            self._check_not_cancelled()
        while self._sync and self._sync.anyone_has_data_for(self._steps + 1):
            yield self._padding(is_needed=False)
            self._check_not_cancelled()

    def _padding(self, is_needed: bool) -> Any:
        """A repeat from the lane whose turn it is."""
        lane = self._lanes[place := self._next_lane()]
        if lane.fillers is None:
            open_again = functools.partial(self._open_again, place)
            lane.fillers = fillers(open_again, self._last, lane.progress.padded)
        if not mark_filler(filler := next(lane.fillers)):
            warnings.warn(UNMARKED, stacklevel=1)
        lane.progress.padded += 1
        self._engine.stats.padded_steps += 1
        self._count_step(lane, is_needed)
        return filler.value

    def _open_again(self, place: int, own: bool) -> Prefetch:
        context = replace(self._contexts[place], pad=True, filler=True, skipping=True)
        context = context if own else replace(context, rank=0, world_size=1)
        # Several lanes would each keep batches ready, perhaps on the device.
        stream = self._engine.open_stream([LaneStart(context)], prefetches=len(self._lanes) == 1)
        self._lanes[place].filler_stream = stream
        return stream

    def _sync_steps(self) -> StepSync:
        engine = self._engine
        chain = ".".join(stage.name for stage in engine.recipe.all_stages())
        sizes = [origin.size_on_all_ranks() or "" for origin in engine.recipe.all_origins()]
        split = f"seed {engine.options.seed}, epoch {self._progress.epoch} and {', '.join(sizes)}"
        split = split if all(sizes) else "its own split"
        lanes = f", in {engine.all_lanes} lanes" if len(self._lanes) > 1 else ""
        return StepSync.of_group(engine.ranks.group, chain, split + lanes)

    def _check_not_cancelled(self) -> None:
        if self._cancelled:
            raise _cancelled()

    def _cancel(self) -> None:
        self._cancelled = True
        self._stop()

    def _stop(self) -> None:
        self._engine.stats.time_pass(running=False)
        if self._sync:
            self._sync.leave()
        for stream in (*(lane.filler_stream for lane in self._lanes), self._stream):
            if stream:
                stream.close()


def _cancelled() -> StreamShardsError:
    return StreamShardsError("this pass was cancelled by a newer iter(), a restore or close()")
