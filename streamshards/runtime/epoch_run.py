"""One pass as the consumer sees it: errors judged, the position kept, ranks kept even."""

import contextlib
import copy
import warnings
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..core.concurrency import Cancelled
from ..core.errors import ShardError, Skip, StreamShardsError
from ..distributed.ranks import warn_of_unsplit_tasks
from ..distributed.step_sync import StepSync
from .engine import Engine
from .fillers import fillers
from .policy import log_total
from .prefetch import Prefetch
from .state import Progress
from .validity import UNMARKED, mark_filler, mark_real


@dataclass
class Shard:
    """`complete` turns true once its batches are exhausted, unless the shard was broken."""

    url: str
    complete: bool = False
    skipped: list[Skip] = field(default_factory=list)


class EpochRun:
    """Making one cancels the last. It keeps `progress` at what has been delivered."""

    def __init__(self, engine: Engine, progress: Progress) -> None:
        self._engine, self._progress = engine, progress
        self._stream, engine.kept_stream = engine.kept_stream, None
        self._filler_stream: Prefetch | None = None
        self._sync: StepSync | None = None
        self._seen, self._skipped, self._steps = progress.seen, progress.skipped, 0
        self._at_boundary = self._cancelled = self._pads = False
        self._batched, self._broken = engine.recipe.is_batched, set[str]()
        engine.cancel()
        self._withdraw = engine.running.register(self._cancel)

    def values(self) -> Generator[Any, None, None]:
        engine, resumed = self._engine, self._progress.restored
        with self._running():
            self._pads = engine.pads
            if self._pads and engine.ranks.world_size > 1:
                self._sync = self._sync_steps()
            values = self._up_to_boundary(self._open(pad=self._pads))
            yield from self._evened(values) if self._pads else values
            if self._skipped and not self._steps and not resumed:
                raise engine.policy.nothing_left(self._skipped)
            if engine.options.epoch_samples:
                engine.kept_stream, self._stream = self._stream, None

    def by_shard(self, urls: Iterable[str]) -> Generator[tuple[Shard, Iterator[Any]], None, None]:
        with self._running():
            stream = self._open(by_shard=True)
            for shard in map(Shard, urls):
                self._at_boundary = False
                # Closed before the next, so that it can never give another shard's batches.
                with contextlib.closing(self._up_to_boundary(stream, shard)) as batches:
                    yield shard, batches
                for _ in self._up_to_boundary(stream):  # what the consumer left of the shard
                    pass
                if not self._at_boundary:
                    break

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self._check_not_cancelled()
        self._progress.restored = False
        self._engine.begin(self._progress)
        self._engine.stats.time_pass(running=True)
        try:
            yield
            self._check_not_cancelled()
        finally:
            log_total(self._skipped, self._seen)
            if not self._cancelled:
                self._withdraw()
                self._stop()

    def _open(self, pad: bool = False, by_shard: bool = False) -> Prefetch:
        engine, progress = self._engine, self._progress
        if self._stream is None:
            warn_of_unsplit_tasks(engine.options.rank, engine.options.world_size)
            engine.warn_of_fixed_shares()
            engine.pool.prepare(engine.recipe.targets, engine.workers())
            context = replace(engine.context(progress.epoch), pad=pad, by_shard=by_shard)
            self._stream = engine.open_stream(context, progress.position.dump())
        return self._stream

    def _up_to_boundary(
        self, stream: Prefetch, shard: Shard | None = None
    ) -> Generator[Any, None, None]:
        progress, stats, broken = self._progress, self._engine.stats, False
        while not self._at_boundary and (stream.pending or self._refill(stream)):
            item = stream.pending.pop()
            self._seen += item.count
            if item.error:
                record = self._engine.policy.skip(item.error, self._skipped + 1, self._seen)
                self._skipped += 1
                if isinstance(item.error, ShardError):
                    broken = True
                    self._broken.add(item.url)
                    self._engine.policy.check_broken(
                        len(self._broken), self._engine.own_parts, item.error
                    )
                if shard:
                    shard.skipped.append(record)
            if item.position is not None:
                progress.position = item.position
                progress.seen, progress.skipped = self._seen, self._skipped
            if item.value is not None:
                self._steps += 1
                stats.steps += 1
                stats.delivered += item.count
                if self._pads and not mark_real(item, self._batched) and stats.padded_rows:
                    warnings.warn(UNMARKED, stacklevel=1)
                value, item.value = item.value, None
                yield value
                del value
            elif item.boundary:
                self._at_boundary = True
            elif not item.error:
                stats.filtered += item.count
        if shard:
            shard.complete = self._at_boundary and not broken

    def _refill(self, stream: Prefetch) -> bool:
        self._check_not_cancelled()
        self._progress.position.settle()
        try:
            return stream.refill()
        except Cancelled:
            raise _cancelled() from None

    def _evened(self, values: Iterator[Any]) -> Generator[Any, None, None]:
        """The values, then repeats for as long as any rank has data."""
        sync, stats, last = self._sync, self._engine.stats, None
        for value in values:
            if sync:
                sync.has_data_for(self._steps)
            last = copy.copy(value) if isinstance(value, dict) else last
            yield value
        with contextlib.closing(fillers(self._open_again, last, self._progress.padded)) as repeats:
            while sync and sync.anyone_has_data_for(self._steps + 1):
                filler = next(repeats)
                if not mark_filler(filler):
                    warnings.warn(UNMARKED, stacklevel=1)
                self._steps += 1
                self._progress.padded += 1
                stats.steps += 1
                stats.padded_steps += 1
                yield filler.value
                self._check_not_cancelled()

    def _open_again(self, own: bool) -> Prefetch:
        context = self._engine.context(self._progress.epoch)
        context = replace(context, pad=True, filler=True, skipping=True)
        context = context if own else replace(context, rank=0, world_size=1)
        self._filler_stream = self._engine.open_stream(context, None)
        return self._filler_stream

    def _sync_steps(self) -> StepSync:
        engine = self._engine
        chain = ".".join(stage.name for stage in engine.recipe.all_stages())
        sizes = [origin.size_on_all_ranks() or "" for origin in engine.recipe.all_origins()]
        split = f"seed {engine.options.seed}, epoch {self._progress.epoch} and {', '.join(sizes)}"
        return StepSync.of_group(
            engine.ranks.group, chain, split if all(sizes) else "its own split"
        )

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
        for stream in (self._filler_stream, self._stream):
            if stream:
                stream.close()


def _cancelled() -> StreamShardsError:
    return StreamShardsError("this pass was cancelled by a newer iter(), a restore or close()")
