"""A seeded blend of several streams."""

import bisect
import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.address import Address
from ..core.item import Item
from ..core.node import (
    Chunks,
    Node,
    StreamContext,
    chunked,
    fetch_by_group,
    fixed_layout,
    inner_state,
    opened,
    unknown_length,
)
from ..core.position import FINISHED, NestedPosition, Position, State, StoredPosition
from ..core.recipe import Origin, Reading, Recipe
from ..core.seeds import stable_hash, uniform
from .repeat import RepeatNode


@dataclass(frozen=True, repr=False, kw_only=True)
class Mix(Origin):
    branches: tuple[Recipe, ...]
    weights: tuple[float, ...]
    stop: str

    def __repr__(self) -> str:
        return f"mix({list(self.branches)}, weights={list(self.weights)}, stop={self.stop!r})"

    def node(self, reading: Reading) -> Node:
        return MixNode(reading.branches, self.weights, self.stop == "first")


class _Refilled(RepeatNode):
    """A part of a mix under `epoch_samples`. It starts again by itself, so the weights hold."""

    patience = 1

    def _may_borrow(self, context: StreamContext) -> bool:
        return context.readers > 1

    def _round(self, number: int, context: StreamContext) -> StreamContext:
        # Until a part first runs out, the order is that of a mix that ends.
        return context.below("round", number) if number else context


class MixNode(Node):
    def __init__(self, parts: list[Node], weights: tuple[float, ...], stop_first: bool) -> None:
        self._parts, self._weights, self._stop_first = parts, weights, stop_first

    def open(self, context: StreamContext, state: State) -> Chunks:
        starts = [inner_state(state, index) for index in range(len(self._parts))]
        with contextlib.ExitStack() as stack:
            streams: list[Iterator[Item]] = [
                itertools.chain.from_iterable(
                    stack.enter_context(opened(part, context.below("part", index), starts[index]))
                )
                for index, part in enumerate(self._parts_in(context))
            ]
            seed = stable_hash(context.salt, "mix", context.reader)
            yield from chunked(self._draw(streams, starts, seed, state["draws"] if state else 0), 8)

    def _parts_in(self, context: StreamContext) -> list[Node]:
        if not context.endless or context.first_order:
            return self._parts
        return [_Refilled(part, 1 if self._stop_first else None) for part in self._parts]

    def _draw(
        self, streams: list[Iterator[Item]], starts: list[State], seed: int, draws: int
    ) -> Iterator[Item]:
        positions: list[Position] = [StoredPosition(start) for start in starts]
        alive = [index for index, start in enumerate(starts) if start != FINISHED]
        while alive:
            bounds = list(itertools.accumulate(self._weights[index] for index in alive))
            while True:
                place = bisect.bisect(bounds, uniform(seed, draws) * bounds[-1], hi=len(alive) - 1)
                index = alive[place]
                if (item := next(streams[index], None)) is None:
                    break
                # A dropped sample uses up no draw, so the weights hold for what is delivered.
                draws += item.value is not None
                item.address = index, item.address
                if item.position is not None:
                    positions[index] = item.position
                    item.position = NestedPosition({"draws": draws}, tuple(positions))
                yield item
            if self._stop_first:
                return
            alive.remove(index)
            positions[index] = StoredPosition(FINISHED)

    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        parts = self._parts_in(context)
        return fetch_by_group(
            addresses, lambda n, inner: parts[n].fetch(context.below("part", n), inner)
        )

    def length(self, context: StreamContext) -> float:
        lengths = [part.length(context.below("part", n)) for n, part in enumerate(self._parts)]
        if self._stop_first and min(lengths) < math.inf:
            raise unknown_length('a mix with stop="first" ends by chance')
        return sum(lengths)

    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        if self._stop_first:
            raise fixed_layout('a mix with stop="first"')
        inner = [
            part.rescale([inner_state(state, n) for state in states], context.below("part", n))
            for n, part in enumerate(self._parts_in(context))
        ]
        return {"draws": 0, "inner": inner}

    def signature(self) -> Any:
        return {"mix": [part.signature() for part in self._parts]}
