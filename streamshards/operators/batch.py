"""Gathers samples into the groups that become batches."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.errors import BadData, bad_sample, describe
from ..core.item import Chunk, Item
from ..core.node import Chunks, Node, StreamContext, Wrapper, opened, unknown_length
from ..core.position import Position, State

# Dropped samples ride along with the next batch, unless it takes this many to come.
_MOST_RIDERS = 256


class Group(NamedTuple):
    """The first `valid` samples are real, and the rest repeats."""

    samples: list[Any]
    valid: int


class GroupNode(Wrapper):
    def __init__(
        self, upstream: Node, size: int, drop_last: bool, cost: Callable[[Any], float] | None
    ) -> None:
        super().__init__(upstream)
        self._size, self._drop_last, self._cost = size, drop_last, cost

    def open(self, context: StreamContext, state: State) -> Chunks:
        out: Chunk = []
        members: list[Item] = []
        spent: float = 0
        latest: Position | None = None

        def close_group(last: bool) -> None:
            nonlocal members, spent
            if members and not (last and self._drop_last and not context.filler):
                out.append(self._group(members, latest, context))
            members, spent = [], 0

        with opened(self.upstream, context, state) as chunks:
            for chunk in chunks:
                for item in chunk:
                    cost = self._price(item) if self._cost and item.value is not None else 1
                    if item.boundary or (item.value is not None and spent + cost > self._size):
                        close_group(last=item.boundary)
                    latest = latest if item.position is None else item.position
                    if item.value is None:
                        if members:
                            item.position = None
                        out.append(item)
                    else:
                        members.append(item)
                        spent += cost
                        if spent >= self._size:
                            close_group(last=False)
                    if out and (out[-1].value or item.boundary or len(out) >= _MOST_RIDERS):
                        yield out
                        out = []
        close_group(last=True)
        yield out

    def _price(self, item: Item) -> float:
        assert self._cost is not None
        try:
            cost = self._cost(item.value)
            if not isinstance(cost, numbers.Real) or not float(cost) >= 0:
                raise BadData(f"cost must return a number of at least 0, not {cost!r}")
        except Exception as error:
            item.fail(bad_sample(item.url, item.key, "batch", describe(error)), error)
            return 0
        return float(cost)

    def _group(
        self, members: list[Item], position: Position | None, context: StreamContext
    ) -> Item:
        samples = [member.value for member in members]
        if context.pad and not self._cost:
            samples = [samples[index % len(members)] for index in range(self._size)]
        first = members[0]
        group = Group(samples, 0 if context.filler else len(members))
        item = Item(group, first.url, first.key, first.salt, position)
        item.count = sum(member.count for member in members)
        return item

    def length(self, context: StreamContext) -> float:
        samples = self.upstream.length(context)
        if samples == math.inf:
            return samples
        if self._cost:
            raise unknown_length("batches close on a cost")
        return samples // self._size if self._drop_last else -(-samples // self._size)
