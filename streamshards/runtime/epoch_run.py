"""One pass as the consumer sees it: errors judged, the position kept, ranks kept even."""

import copy
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ..core.concurrency import Cancelled
from ..core.errors import ShardError, Skip, StreamShardsError
from ..core.item import Item
from ..distributed.step_sync import StepSync
from .policy import Policy
from .prefetch import Prefetch
from .state import Progress
from .stats import Stats


@dataclass
class Shard:
    """`complete` turns true once its batches are exhausted, unless the shard was broken."""

    url: str
    complete: bool = False
    skipped: list[Skip] = field(default_factory=list)


class Feed:
    """Items one by one. Under `epoch_samples` it outlives its pass, and serves the next."""

    def __init__(self, prefetch: Prefetch) -> None:
        self.prefetch = prefetch
        self.pending: list[Item] = []  # reversed, so that a delivered item is let go

    def refill(self) -> bool:
        chunk = self.prefetch.next_chunk()
        self.pending = chunk[::-1] if chunk else []
        return bool(chunk)

    def close(self) -> None:
        self.prefetch.close()
        self.pending = []


class Delivery:
    def __init__(self, progress: Progress, policy: Policy, stats: Stats) -> None:
        self.progress, self._policy, self._stats = progress, policy, stats
        self.seen, self.skipped = progress.seen, progress.skipped
        self.steps = 0
        self.at_boundary = self.cancelled = False

    def values(self, feed: Feed, shard: Shard | None = None) -> Generator[Any, None, None]:
        """Up to the next boundary, or the end."""
        progress, stats = self.progress, self._stats
        self.at_boundary = broken = False
        while not self.at_boundary and (feed.pending or self._refill(feed)):
            item = feed.pending.pop()
            self.seen += item.count
            if item.error:
                self.skipped += 1
                record = self._policy.skip(item.error, self.skipped, self.seen)
                broken |= isinstance(item.error, ShardError)
                if shard:
                    shard.skipped.append(record)
            if item.position is not None:
                progress.position = item.position
                progress.seen, progress.skipped = self.seen, self.skipped
            if item.value is not None:
                self.steps += 1
                stats.steps += 1
                stats.delivered += item.count
                value, item.value = item.value, None
                yield value
                del value
            elif item.boundary:
                self.at_boundary = True
            elif not item.error:
                stats.filtered += item.count
        if shard:
            shard.complete = self.at_boundary and not broken

    def pass_over(self, feed: Feed) -> None:
        """Drops what the consumer left of a shard."""
        for _ in self.values(feed):
            pass

    def _refill(self, feed: Feed) -> bool:
        try:
            if not self.cancelled:
                self.progress.position.settle()
                return feed.refill()
        except Cancelled:
            pass
        raise cancelled()

    def evened(
        self,
        values: Iterator[Any],
        agreement: StepSync | None,
        open_fillers: Callable[[bool], Feed],
    ) -> Generator[Any, None, None]:
        """The values, then repeats for as long as any rank has data."""
        last = None
        for value in values:
            if agreement:
                agreement.has_data_for(self.steps)
            if isinstance(value, dict):
                value.setdefault("__valid__", True)
                last = copy.copy(value)
            yield value
        fillers = _fillers(open_fillers, last, self.progress.padded)
        try:
            while agreement and agreement.anyone_has_data_for(self.steps + 1):
                filler = next(fillers)
                self.steps += 1
                self.progress.padded += 1
                self._stats.steps += 1
                self._stats.padded_steps += 1
                yield filler
                if self.cancelled:
                    raise cancelled()
        finally:
            fillers.close()


def cancelled() -> StreamShardsError:
    return StreamShardsError("this pass was cancelled by a newer iter(), a restore or close()")


def _fillers(
    open_fillers: Callable[[bool], Feed], last: dict[str, Any] | None, given: int
) -> Generator[Any, None, None]:
    """The rank's own data again, else anyone's, else its last batch. Resumes after `given`."""
    for own in (True, False):
        found = True
        while found:
            found, feed = False, open_fillers(own)
            try:
                while feed.refill():
                    for item in reversed(feed.pending):
                        if item.position is not None:
                            item.position.settle()
                        if item.value is not None:
                            found, given = True, given - 1
                            if given < 0:
                                yield _invalid(item.value)
            finally:
                feed.close()
    if last is None:
        raise StreamShardsError('this rank has no sample to pad with; give it data, or even="off"')
    while True:
        yield _invalid(copy.deepcopy(last))


def _invalid(value: Any) -> Any:
    if isinstance(value, dict):
        flags = value.get("__valid__")
        value["__valid__"] = torch.zeros_like(flags) if isinstance(flags, torch.Tensor) else False
    return value
