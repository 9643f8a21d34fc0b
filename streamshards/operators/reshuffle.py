"""The `reshuffle` stage, which shuffles where it stands."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..contracts.node import Node, StreamContext
from ..contracts.operator import Operator
from ..contracts.recipe import Stage
from ..contracts.stats import Stats
from ..core.errors import check_int
from ..core.seeds import scramble
from .bucket import PATIENCE
from .custom.apply import OperatorNode


@dataclass(frozen=True, repr=False)
class Reshuffle(Stage):
    name = "reshuffle"
    holds_items = regroups = shuffles = True
    buffer: int

    def __post_init__(self) -> None:
        check_int("buffer", self.buffer)

    def node(self, upstream: Node, stats: Stats) -> Node:
        return ReshuffleNode(
            upstream,
            lambda seed: ShuffleBuffer(self.buffer, seed),
            self.name,
            stats,
            settings=self.buffer,
        )


class ReshuffleNode(OperatorNode):
    def length(self, context: StreamContext) -> float:
        return self.upstream.length(context)


class ShuffleBuffer(Operator):
    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed, self._arrivals = size, seed, 0
        # Side by side, the oldest first.
        self._items: list[Any] = []
        self._since: list[int] = []

    def push(self, item: Any) -> Iterator[Any]:
        self._arrivals += 1
        self._items.append(item)
        self._since.append(self._arrivals)
        if len(self._items) >= self._size:
            overdue = self._arrivals - self._since[0] >= PATIENCE * self._size
            yield self._take(0 if overdue else scramble(self._seed, self._arrivals))

    def flush(self) -> Iterator[Any]:
        while self._items:
            yield self._take(scramble(self._seed, self._arrivals + len(self._items)))

    def state_dict(self) -> Any:
        return self._seed, self._arrivals, self._items, self._since

    def load_state_dict(self, state: Any) -> None:
        self._seed, self._arrivals, self._items, self._since = state

    def _take(self, draw: int) -> Any:
        index = draw % len(self._items)
        del self._since[index]
        return self._items.pop(index)
