"""Times a source, and is where a cancelled pass stops reading."""

import time

from ..contracts.node import Chunks, Node, StreamContext, Wrapper, opened, unknown_length
from ..contracts.position import State
from ..contracts.stats import PartStats, StageStats


class SourceMeter(Wrapper):
    def __init__(self, upstream: Node, stats: StageStats) -> None:
        super().__init__(upstream)
        self._stats = stats

    def open(self, context: StreamContext, state: State) -> Chunks:
        with opened(self.upstream, context, state) as chunks:
            start = time.perf_counter()
            for chunk in chunks:
                self._stats.seconds += time.perf_counter() - start
                self._stats.items += len(chunk) - (bool(chunk) and chunk[-1].boundary)
                context.scope.check()
                yield chunk
                start = time.perf_counter()

    def length(self, context: StreamContext) -> float:
        if context.skipping:
            raise unknown_length("on_error may skip samples, whatever their counts")
        return self.upstream.length(context)


class PassCounter(Wrapper):
    """Counts how often the source of a mix's part is read to its end."""

    def __init__(self, upstream: Node, stats: PartStats) -> None:
        super().__init__(upstream)
        self._stats = stats

    def open(self, context: StreamContext, state: State) -> Chunks:
        counts = context.first_lane and not context.filler
        if counts and context.path[-2] == "round":  # a resumed run knows of the earlier rounds
            self._stats.passes = max(self._stats.passes, int(context.path[-1]))
        with opened(self.upstream, context, state) as chunks:
            yield from chunks
        self._stats.passes += counts
