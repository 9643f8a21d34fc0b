"""The order of sources whose items can be had by number: manifests and map-style datasets."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ..contracts.address import Address
from ..contracts.item import Item
from ..contracts.node import Chunks, Node, StreamContext, chunked, fixed_layout
from ..contracts.position import FINISHED, State, StoredPosition
from ..core.seeds import permuted, salt_again, stable_hash


class Indexed(Protocol):
    def __len__(self) -> int: ...

    def item(self, index: int, context: StreamContext, epoch: int) -> Item:
        """Quick: whatever is slow is left to a stage, which runs in the pool.

        Its salt says how often the same sample came before.
        """

    def fingerprint(self) -> str: ...


class IndexedNode(Node):
    """Ranks take every n-th entry of one order. `resized` lists how far each earlier layout got."""

    def __init__(self, source: Indexed, shuffle: bool, presplit: bool) -> None:
        self._source, self._shuffle, self._presplit = source, shuffle, presplit

    def open(self, context: StreamContext, state: State) -> Chunks:
        done, resized = (state["done"], state["resized"]) if state else (0, [])
        size, seed, salt = len(self._source), stable_hash(context.salt, "rows"), context.salt
        left, place_of = _remainder(size, resized)
        epoch = context.user_epoch

        def item(step: int, index: int) -> Item:
            index = permuted(place_of(index), size, seed) if self._shuffle else place_of(index)
            made = self._source.item(index, context, epoch)
            made.salt = salt_again(salt, 0 if context.first_order else made.salt)
            made.position = StoredPosition({"done": step, "resized": resized})
            made.address = index
            return made

        yield from chunked(map(item, itertools.count(done + 1), self._mine(left, context)[done:]))

    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        len(self._source)  # a manifest is indexed by this
        items = [self._source.item(index, context, context.user_epoch) for index in addresses]
        for item in items:
            item.salt = salt_again(context.salt, 0 if context.first_order else item.salt)
        return items

    def _mine(self, size: int, context: StreamContext) -> range:
        if self._presplit:
            return range(context.worker, size, context.num_workers)
        return range(context.reader, size, context.readers)

    def length(self, context: StreamContext) -> float:
        return len(self._mine(len(self._source), context))

    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        if self._presplit:
            raise fixed_layout("a source with presplit=True")
        size = len(self._source)
        earlier: list[Any] = next(
            (state["resized"] for state in states if isinstance(state, dict)), []
        )
        done = [size if state == FINISHED else state["done"] if state else 0 for state in states]
        return {"done": 0, "resized": [*earlier, done]}

    def signature(self) -> Any:
        return {"source": self._source.fingerprint(), "shuffle": self._shuffle}


def _remainder(size: int, resized: list[list[int]]) -> tuple[int, Callable[[int], int]]:
    """How many entries earlier layouts left, and where each of them stood at first."""
    layers = []
    for done in resized:
        rests = [range(rank, size, len(done))[count:] for rank, count in enumerate(done)]
        starts = [0, *itertools.accumulate(map(len, rests))]
        layers.append((rests, starts))
        size = starts[-1]

    def place_of(index: int) -> int:
        for rests, starts in reversed(layers):
            rank = bisect.bisect(starts, index) - 1
            index = rests[rank][index - starts[rank]]
        return index

    return size, place_of
