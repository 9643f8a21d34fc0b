"""A stream several times over, each round with its own shuffle."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..core.address import Address
from ..core.errors import check_int
from ..core.item import Item
from ..core.node import Chunks, Node, StreamContext, Wrapper, fetch_by_group, inner_state, opened
from ..core.operation import Operation
from ..core.position import FINISHED, NestedPosition, State
from ..core.stats import Stats

# A rank with very little data can come up empty in one round and not in the next.
_EMPTY_ROUNDS = 16


@dataclass(frozen=True, repr=False)
class Repeat(Operation):
    name = "repeat"
    sets_length = True
    epochs: int | None = None

    def __post_init__(self) -> None:
        if self.epochs is not None:
            check_int("epochs", self.epochs)

    def node(self, upstream: Node, stats: Stats) -> Node:
        return RepeatNode(upstream, self.epochs)


class RepeatNode(Wrapper):
    """`ahead` holds the states of later rounds that other ranks had begun before a rescale."""

    def __init__(self, upstream: Node, rounds: int | None) -> None:
        super().__init__(upstream)
        self._rounds = rounds

    def open(self, context: StreamContext, state: State) -> Chunks:
        first = state["round"] if state else 0
        starts = [inner_state(state), *(state["ahead"] if state else ())]
        empty = 0
        for number in (
            itertools.count(first) if self._rounds is None else range(first, self._rounds)
        ):
            start = starts.pop(0) if starts else None
            fields = {"round": number, "ahead": list(starts)}
            empty += start is None
            with opened(self.upstream, context.below("round", number), start) as chunks:
                for chunk in chunks:
                    for item in chunk:
                        if item.value is not None:
                            empty, item.address = 0, (number, item.address)
                        if item.position is not None:
                            item.position = NestedPosition(fields, (item.position,))
                    yield chunk
            if empty >= _EMPTY_ROUNDS and self._rounds is None:
                return

    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        return fetch_by_group(
            addresses, lambda n, inner: self.upstream.fetch(context.below("round", n), inner)
        )

    def length(self, context: StreamContext) -> float:
        if self._rounds is None:
            return math.inf
        return sum(self.upstream.length(context.below("round", n)) for n in range(self._rounds))

    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        begun = {
            rank: (state["round"], [*state["inner"], *state["ahead"]]) if state else (0, [None])
            for rank, state in enumerate(states)
            if state != FINISHED
        }
        if not begun:
            return FINISHED

        def state_in(number: int, rank: int) -> State:
            if rank not in begun or number < begun[rank][0]:
                return FINISHED
            first, starts = begun[rank]
            return starts[number - first] if number - first < len(starts) else None

        first = min(number for number, _ in begun.values())
        stop = max(number + len(starts) for number, starts in begun.values())
        if len(begun) < len(states):
            stop = self._rounds or stop
        rounds = [
            self.upstream.rescale(
                [state_in(number, rank) for rank in range(len(states))],
                context.below("round", number),
            )
            for number in range(first, stop)
        ]
        return {"round": first, "ahead": rounds[1:], "inner": rounds[:1]}

    def signature(self) -> Any:
        return {"repeat": self.upstream.signature()}
