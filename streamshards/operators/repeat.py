"""A stream several times over, each round with its own shuffle."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..contracts.address import Address
from ..contracts.item import Item
from ..contracts.node import (
    Chunks,
    Node,
    StreamContext,
    Wrapper,
    fetch_by_group,
    inner_state,
    opened,
)
from ..contracts.position import FINISHED, NestedPosition, State
from ..contracts.recipe import Stage
from ..contracts.stats import Stats
from ..core.concurrency import CancelScope
from ..core.errors import check_int

# A rank with very little data can come up empty in one round and not in the next.
_EMPTY_ROUNDS = 16


@dataclass(frozen=True, repr=False)
class Repeat(Stage):
    name = "repeat"
    sets_length = True
    epochs: int | None = None

    def __post_init__(self) -> None:
        if self.epochs is not None:
            check_int("epochs", self.epochs)

    def node(self, upstream: Node, stats: Stats) -> Node:
        return RepeatNode(upstream, self.epochs)


class RepeatNode(Wrapper):
    """`ahead` holds the states of later rounds that other ranks had begun before a rescale.

    In a mix, a rank whose share stays empty *borrows*: it reads a whole round, as if it were
    alone, so that the weights hold on it too.
    """

    patience = _EMPTY_ROUNDS

    def __init__(self, upstream: Node, rounds: int | None) -> None:
        super().__init__(upstream)
        self._rounds = rounds

    def open(self, context: StreamContext, state: State) -> Chunks:
        state = state or {"round": 0, "ahead": [], "inner": [None]}
        number, starts = state["round"], [*state["inner"], *state["ahead"]]
        empty, borrowing = state.get("empty", 0), state.get("borrowing", False)
        rounds = self._rounds or context.trial_rounds or math.inf
        while number < rounds:
            start = starts.pop(0) if starts else None
            empty += start is None
            found = {"round": number, "ahead": list(starts)} | (
                {"borrowing": True} if borrowing else {}
            )
            fields, label = (
                found | ({"empty": empty} if empty else {}),
                ~number if borrowing else number,
            )
            with opened(self.upstream, self._watched(label, context), start) as chunks:
                for chunk in chunks:
                    for item in chunk:
                        if item.value is not None:
                            empty, fields, item.address = 0, found, (label, item.address)
                        if item.position is not None:
                            item.position = NestedPosition(fields, (item.position,))
                    yield chunk
            if self._rounds is None and context.is_in_vain and context.is_in_vain(context.scope):
                return
            borrowing = not borrowing and empty >= self.patience and self._may_borrow(context)
            if borrowing:
                starts.insert(0, None)
            elif empty >= _EMPTY_ROUNDS and self._rounds is None:
                return
            else:
                number += 1

    def _watched(self, label: int, context: StreamContext) -> StreamContext:
        inner = self._context_of(label, context)
        if context.trial_rounds:  # fewer for each repeat within another, since they multiply
            return replace(inner, trial_rounds=max(1, context.trial_rounds // 4))
        return replace(inner, is_in_vain=_Trial(self.upstream, inner)) if inner.endless else inner

    def _may_borrow(self, context: StreamContext) -> bool:
        in_mix = "part" in context.path and not context.first_order
        return in_mix and context.readers > 1 and self._rounds is None

    def _context_of(self, label: int, context: StreamContext) -> StreamContext:
        """A round's label is its number, inverted if it is borrowed."""
        alone = replace(context, rank=0, world_size=1, worker=0, num_workers=1)
        return self._round(~label, alone) if label < 0 else self._round(label, context)

    def _round(self, number: int, context: StreamContext) -> StreamContext:
        return context.below("round", number)

    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        return fetch_by_group(
            addresses, lambda n, inner: self.upstream.fetch(self._context_of(n, context), inner)
        )

    def length(self, context: StreamContext) -> float:
        if self._rounds is None:
            return math.inf
        return sum(self.upstream.length(context.below("round", n)) for n in range(self._rounds))

    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        begun = {
            rank: (state["round"], [_own_rest(state), *state["ahead"]]) if state else (0, [None])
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
                self._round(number, context),
            )
            for number in range(first, stop)
        ]
        return {"round": first, "ahead": rounds[1:], "inner": rounds[:1]}

    def signature(self) -> Any:
        return {"repeat": self.upstream.signature()}


class RefillNode(RepeatNode):
    """A part of a mix under `epoch_samples`. It starts again by itself, so the weights hold."""

    patience = 1

    def _may_borrow(self, context: StreamContext) -> bool:
        return context.readers > 1

    def _round(self, number: int, context: StreamContext) -> StreamContext:
        # Until a part first runs out, the order is that of a mix that ends.
        return context.below("round", number) if number else context


class _Trial:
    """Tells an endless repeat inside a round whether the stages after it leave nothing.

    Such a round would never end, and never give anything. Items that are held back cannot be
    told from those that are lost, so this reads a finite copy of the round up to its first value.
    The answer depends on no position, and so is the same after a resume.
    """

    def __init__(self, node: Node, context: StreamContext) -> None:
        self._node, self._context = node, context
        self._gives_nothing: bool | None = None

    def __call__(self, scope: CancelScope) -> bool:
        if self._context.is_in_vain and self._context.is_in_vain(scope):
            return True
        if self._gives_nothing is None:
            finite = replace(
                self._context, filler=True, trial_rounds=_EMPTY_ROUNDS, is_in_vain=None, scope=scope
            )
            with opened(self._node, finite, None) as chunks:
                self._gives_nothing = all(item.value is None for chunk in chunks for item in chunk)
        return self._gives_nothing


def _own_rest(state: State) -> State:
    return FINISHED if state.get("borrowing") else inner_state(state)
