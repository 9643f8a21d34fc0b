"""Times a source, and is where a cancelled pass stops reading."""

import time

from ..core.node import Chunks, Node, StreamContext, Wrapper, opened, unknown_length
from ..core.position import State
from ..core.stats import StageStats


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
