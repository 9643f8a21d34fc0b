"""The items of a node, prefetched and ready for the consumer's CUDA stream."""

import atexit
import contextlib
import os
import time
import weakref
from collections.abc import Generator, Sequence
from typing import Any

from ..contracts.item import Chunk
from ..contracts.node import Node
from ..contracts.stats import Stats
from ..core.concurrency import Background, CancelScope
from .lanes import LaneStart, in_turns
from .workers.threads import keep_torch_to_this_thread

_running: weakref.WeakSet["Prefetch"] = weakref.WeakSet()
os.register_at_fork(after_in_child=_running.clear)


@atexit.register
def _close_all() -> None:
    """A daemon thread that is inside torch when Python ends would abort the process."""
    for prefetch in list(_running):
        prefetch.close()


class Prefetch:
    """With a `depth` of 0 the last stages run in the caller's thread, on the caller's stream."""

    def __init__(
        self,
        node: Node,
        starts: Sequence[LaneStart],
        depth: int,
        copies: Any,
        stats: Stats,
    ) -> None:
        self._scope, self._stats = CancelScope(), stats
        self._side = side = copies if depth else None
        if side:
            side.note_callers_work()
        self._owner = os.getpid()
        self.pending: Chunk = []  # reversed, so that a delivered item is let go

        def produce(scope: CancelScope) -> Generator[tuple[Chunk, Any], None, None]:
            if depth:
                keep_torch_to_this_thread()
            if side:
                side.enter()
                side.follow_caller()
            with contextlib.closing(in_turns(node, starts, scope)) as chunks:
                for chunk in filter(None, chunks):
                    yield chunk, side.mark() if side else None
                    del chunk
                    if side:
                        side.follow_caller()

        def blocked(seconds: float) -> None:
            stats.stages[-1].blocked += seconds

        self._chunks: Any = (
            Background(produce, depth, self._scope, "prefetch", blocked)
            if depth
            else produce(self._scope)
        )
        _running.add(self)

    def refill(self) -> bool:
        """Waits for the next chunk, and puts it in `pending`. False at the end."""
        if self._side:
            self._side.note_callers_work()
        start = time.perf_counter()
        chunk, ready = next(self._chunks, ([], None))
        self._stats.consumer_wait += time.perf_counter() - start
        if self._side and ready is not None:
            self._side.hand_over([item.value for item in chunk], ready)
        self.pending = chunk[::-1]
        return bool(chunk)

    def close(self) -> None:
        if os.getpid() == self._owner:  # a forked child must not stop its parent's commands
            self._scope.cancel()
            if not getattr(self._chunks, "gi_running", False):
                self._chunks.close()
            self.pending = []
            _running.discard(self)
