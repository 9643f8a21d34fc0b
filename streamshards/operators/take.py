"""The first n values of a stream."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..contracts.node import Chunks, Node, StreamContext, Wrapper, fixed_layout, inner_state, opened
from ..contracts.position import NestedPosition, State
from ..contracts.recipe import Stage
from ..contracts.stats import Stats
from ..core.errors import check_int


@dataclass(frozen=True, repr=False)
class Take(Stage):
    name = "take"
    sets_length = True
    n: int

    def __post_init__(self) -> None:
        check_int("n", self.n, 0)

    def node(self, upstream: Node, stats: Stats) -> Node:
        return TakeNode(upstream, self.n)


class TakeNode(Wrapper):
    def __init__(self, upstream: Node, count: int) -> None:
        super().__init__(upstream)
        self._count = count

    def open(self, context: StreamContext, state: State) -> Chunks:
        taken = state["taken"] if state else 0
        if taken >= self._count:
            return
        with opened(self.upstream, context, inner_state(state)) as chunks:
            for chunk in chunks:
                for end, item in zip(itertools.count(1), chunk):
                    taken += item.value is not None
                    if item.position is not None:
                        item.position = NestedPosition({"taken": taken}, (item.position,))
                    if taken == self._count:
                        yield chunk[:end]
                        return
                yield chunk

    def length(self, context: StreamContext) -> float:
        return min(self._count, self.upstream.length(context))

    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        raise fixed_layout("take() counts for each rank, so it")

    def signature(self) -> Any:
        return {"take": self.upstream.signature()}
