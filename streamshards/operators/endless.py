"""Stops an endless stream of which the stages leave nothing, since it would never give or end."""

import contextlib
import math

from ..contracts.node import Chunks, StreamContext, Wrapper, opened
from ..contracts.position import State
from ..core.errors import ConfigError

# The same samples must have been dropped so often, and so many in all, with none kept between.
_TIMES_EACH, _LEAST_DROPPED = 16, 10_000
_MOST_REMEMBERED = 1 << 18


class EndlessGuard(Wrapper):
    """Judges what was dropped since the guard before it.

    One stands before each stage that holds items, so that a batch may take any time to fill.
    """

    def open(self, context: StreamContext, state: State) -> Chunks:
        dropped, distinct = 0, set[int]()
        with opened(self.upstream, context, state) as chunks:
            for chunk in chunks:
                for item in chunk:
                    if item.value is not None:
                        if dropped:
                            dropped, distinct = 0, set()
                    elif item.key is not None and not item.is_judged:
                        item.is_judged = True
                        if len(distinct) < _MOST_REMEMBERED:
                            dropped += 1
                            distinct.add(hash((item.url, item.key)))
                yield chunk
                if dropped >= max(_LEAST_DROPPED, _TIMES_EACH * len(distinct)):
                    self._refuse_if_endless(context, chunk[-1].error if chunk else None)
                    dropped, distinct = 0, set()

    def _refuse_if_endless(self, context: StreamContext, last_error: Exception | None) -> None:
        with contextlib.suppress(TypeError):  # of a length that is not known
            if not context.trial_rounds and self.length(context) == math.inf:
                raise last_error or ConfigError(
                    f"the stream repeats for ever, and rank {context.rank} has dropped all of it "
                    f"{_TIMES_EACH} times over. Check the stages after the repeat, such as a "
                    "filter, or a batch with by= and drop_last=True whose buckets never fill"
                )
