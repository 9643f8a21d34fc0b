"""A seeded blend of several streams."""

import bisect
import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..contracts.address import Address
from ..contracts.item import Item, gone
from ..contracts.node import (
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
from ..contracts.position import FINISHED, NestedPosition, Position, State, StoredPosition
from ..contracts.recipe import Origin, Reading, Recipe
from ..contracts.stats import PartStats
from ..core.errors import ConfigError, check_positive
from ..core.seeds import stable_hash, uniform
from .repeat import RefillNode


@dataclass(frozen=True, repr=False, kw_only=True)
class Mix(Origin):
    """Named parts are sorted, so that the order in which they were given plays no part."""

    branches: tuple[Recipe, ...]
    weights: tuple[float, ...]
    stop: str
    names: tuple[str, ...] = ()

    def __repr__(self) -> str:
        parts, weights = (
            dict(zip(self.names, each)) or list(each) for each in (self.branches, self.weights)
        )
        return f"mix({parts}, weights={weights}, stop={self.stop!r})"

    @property
    def refills(self) -> bool:
        return self.stop == "all"

    def node(self, reading: Reading) -> Node:
        keys = self.names or range(len(self.branches))
        parts = map(_Part, keys, self.weights, *zip(*reading.branches))
        return MixNode(list(parts), bool(self.names), self.stop == "first")


def part_names(parts: Mapping[str, Any]) -> tuple[str, ...]:
    for name in parts:
        if not isinstance(name, str) or not name or "/" in name:
            raise ConfigError(f"a part's name must be a text without a slash, not {name!r}")
    return tuple(sorted(parts))


def part_weights(names: tuple[str, ...], count: int, weights: Any) -> tuple[float, ...]:
    if weights is None:
        return (1.0,) * count
    if bool(names) != isinstance(weights, Mapping):
        raise ConfigError("the parts of a mix and their weights must both be lists, or both dicts")
    if not names:
        if len(shares := tuple(check_positive("a weight", each) for each in weights)) != count:
            raise ConfigError(f"mix has {count} pipelines but {len(shares)} weights")
        return shares
    if set(weights) != set(names):
        raise ConfigError(f"mix has the parts {list(names)}, but weights for {list(weights)}")
    shares = tuple(
        0.0
        if weights[name] == 0
        else check_positive(f"the weight of {name!r}, if not 0,", weights[name])
        for name in names
    )
    if not any(shares):
        raise ConfigError("all weights of the mix are 0")
    return shares


class _Part(NamedTuple):
    key: Any  # its name, or its number
    weight: float
    node: Node
    stats: PartStats

    def context(self, of_mix: StreamContext) -> StreamContext:
        """A name is quoted, so that none can be taken for another step of the path."""
        return of_mix.below("part", self.key if isinstance(self.key, int) else ascii(self.key))


class MixNode(Node):
    def __init__(self, parts: list[_Part], named: bool, stop_first: bool) -> None:
        self._parts, self._stop_first = parts, stop_first
        self._names = {"names": [part.key for part in parts]} if named else {}

    def open(self, context: StreamContext, state: State) -> Chunks:
        starts = [self._state_of(part, state) for part in self._parts]
        with contextlib.ExitStack() as stack:
            streams: list[Iterator[Item]] = [
                itertools.chain.from_iterable(
                    stack.enter_context(opened(*self._running(part, context), start))
                )
                for part, start in zip(self._parts, starts)
            ]
            draws = state["draws"] if state else 0
            yield from chunked(self._draw(streams, starts, context, draws), 8)

    def _running(self, part: _Part, context: StreamContext) -> tuple[Node, StreamContext]:
        node = part.node
        if context.endless and not context.first_order:
            node = RefillNode(node, 1 if self._stop_first else None)
        return node, part.context(context)

    def _state_of(self, part: _Part, state: State) -> State:
        """A part that the state does not know starts from its beginning."""
        if not self._names or not isinstance(state, dict):
            return inner_state(state, part.key)
        return dict(zip(state["names"], state["inner"])).get(part.key)

    def _draw(
        self, streams: list[Iterator[Item]], starts: list[State], context: StreamContext, draws: int
    ) -> Iterator[Item]:
        parts, seed = self._parts, stable_hash(context.salt, "mix", context.reader)
        positions: list[Position] = [StoredPosition(start) for start in starts]
        alive = [n for n, start in enumerate(starts) if start != FINISHED and parts[n].weight]
        while alive:
            bounds = list(itertools.accumulate(parts[index].weight for index in alive))
            while True:
                place = bisect.bisect(bounds, uniform(seed, draws) * bounds[-1], hi=len(alive) - 1)
                index = alive[place]
                if (item := next(streams[index], None)) is None:
                    break
                # A dropped sample uses up no draw, so the weights hold for what is delivered.
                if item.value is not None:
                    draws += 1
                    parts[index].stats.samples += 0 if context.filler else item.count
                item.address = parts[index].key, item.address
                if item.position is not None:
                    positions[index] = item.position
                    fields = {"draws": draws, **self._names}
                    item.position = NestedPosition(fields, tuple(positions))
                yield item
            if self._stop_first:
                return
            alive.remove(index)
            positions[index] = StoredPosition(FINISHED)

    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        parts = {part.key: part for part in self._parts}

        def fetch_from(key: Any, inner: list[Address]) -> list[Item]:
            if key not in parts:
                return [gone() for _ in inner]
            node, below = self._running(parts[key], context)
            return node.fetch(below, inner)

        return fetch_by_group(addresses, fetch_from)

    def length(self, context: StreamContext) -> float:
        drawn = [part for part in self._parts if part.weight]
        for part in () if self._stop_first else drawn:
            with contextlib.suppress(TypeError):  # beside an endless part, no other length matters
                if part.node.length(part.context(context)) == math.inf:
                    return math.inf
        lengths = [part.node.length(part.context(context)) for part in drawn]
        if self._stop_first and min(lengths) < math.inf:
            raise unknown_length('a mix with stop="first" ends by chance')
        return sum(lengths)

    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        if self._stop_first:
            raise fixed_layout('a mix with stop="first" ends on each rank by chance, so it')

        def rest_of(part: _Part) -> State:
            inner = [self._state_of(part, state) for state in states]
            known = [part.key in each.get("names", ()) for each in states if isinstance(each, dict)]
            if self._names and known and not any(known):
                return None
            node, below = self._running(part, context)
            return node.rescale(inner, below)

        return {"draws": 0, **self._names, "inner": list(map(rest_of, self._parts))}

    def signature(self) -> Any:
        signatures = {part.key: part.node.signature() for part in self._parts}
        return {"mix": signatures if self._names else list(signatures.values())}

    def tuning(self) -> Any:
        return [(part.key, part.weight, part.node.tuning()) for part in self._parts]
