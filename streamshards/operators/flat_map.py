"""The `flat_map` stage: the function runs in the pool, and a node lets its results out."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..contracts.address import Address, pack_addresses, unpack_addresses
from ..contracts.item import Item, gone
from ..contracts.node import (
    Chunks,
    Node,
    StreamContext,
    Wrapper,
    chunked_by_samples,
    endless_or_unknown,
    fetch_whole,
    inner_state,
    opened,
)
from ..contracts.position import Position, State, StoredPosition
from ..contracts.recipe import Recipe, Stage
from ..contracts.stats import Stats
from ..core.errors import StateError, bad_sample, check_callable, describe
from ..core.seeds import scramble
from ..transforms.functions import MapToList


@dataclass(frozen=True, repr=False)
class FlatMap(Stage):
    name = "flat_map"
    per_sample = splits_samples = True
    fn: Callable[..., Any]
    rng: bool = False

    def __post_init__(self) -> None:
        check_callable("fn", self.fn)

    def joined_to(self, before: list[Stage], recipe: Recipe) -> list[Stage]:
        return [*before, MapToList(self.fn, self.rng), self]

    def node(self, upstream: Node, stats: Stats) -> Node:
        return FlattenNode(upstream, self.label_in(stats))

    def makes(self) -> None:
        return None


class _Midway(NamedTuple):
    """`begun` has the address of each list that is partly delivered, and how much of it is."""

    inner: Position
    epoch: int
    begun: tuple[tuple[Address, int], ...]

    def settle(self) -> None:
        self.inner.settle()

    def dump(self) -> State:
        begun = pack_addresses(self.begun)
        return {"epoch": self.epoch, "begun": begun, "inner": [self.inner.dump()]}


class FlattenNode(Wrapper):
    def __init__(self, upstream: Node, label: str) -> None:
        super().__init__(upstream)
        self._label = label

    def open(self, context: StreamContext, state: State) -> Chunks:
        with opened(self.upstream, context, inner_state(state)) as chunks:
            parents = itertools.chain.from_iterable(chunks)
            yield from chunked_by_samples(self._children(parents, context, state), self.chunk_items)

    def _children(
        self, parents: Iterator[Item], context: StreamContext, state: State
    ) -> Iterator[Item]:
        epoch, begun = context.epoch, _begun(state, context)
        start = StoredPosition(inner_state(state))
        found = fetch_whole(self.upstream, context, (address for address, _ in begun))
        for number, (address, done) in enumerate(begun, 1):
            parent = found.pop(address)
            parent.address, parent.position = address, start
            yield from _rest_of(parent, done, epoch, begun[number:])
        for parent in parents:
            epoch += parent.boundary
            if parent.value == []:
                parent.removed_by = self._label
            yield from _rest_of(parent, 0, epoch, ())

    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        parents = fetch_whole(self.upstream, context, (parent for _, parent in addresses))
        return [_child(parents[parent], index) for index, parent in addresses]

    def length(self, context: StreamContext) -> float:
        return endless_or_unknown(self.upstream, context, "flat_map() may give any number of items")

    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        inner = self.upstream.rescale(list(map(inner_state, states)), context)
        begun = tuple(each for state in states for each in _begun(state, context))
        mine = begun[context.rank :: context.world_size]
        return _Midway(StoredPosition(inner), context.epoch, mine).dump()

    def signature(self) -> Any:
        return {"flat_map": self.upstream.signature()}


def _begun(state: State, context: StreamContext) -> Any:
    """Nothing, if `set_epoch` has moved on since."""
    current = isinstance(state, dict) and state["epoch"] == context.epoch
    return unpack_addresses(state["begun"]) if current else ()


def _rest_of(parent: Item, done: int, epoch: int, later: Any) -> Iterator[Item]:
    inner = parent.position
    if not parent.value and not (done and parent.count):
        parent.value = None
        parent.position = None if inner is None else _Midway(inner, epoch, later)
        yield parent
        return
    count = max(len(parent.value), done + 1)  # so that a list that has shrunk is noticed
    for index in range(done, count):
        child = _child(parent, index)
        if inner is not None:
            begun = ((parent.address, index + 1),) if index + 1 < count else ()
            child.position = _Midway(inner, epoch, begun + later)
        yield child


def _child(parent: Item, index: int) -> Item:
    if parent.value is None:
        return gone()
    if index >= len(parent.value):
        raise StateError(
            f"flat_map() gives fewer items for key {parent.key!r} than when the state was saved"
        )
    salt = scramble(parent.salt, index)
    child = Item(parent.value[index], parent.url, parent.key, salt, None, (index, parent.address))
    if isinstance(error := child.value, Exception):
        child.fail(bad_sample(child.url, child.key, "flat_map", describe(error)), error)
    return child
