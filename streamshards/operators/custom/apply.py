"""The `apply` stage."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...contracts.address import Address, Shared
from ...contracts.item import Item, gone
from ...contracts.node import (
    Chunks,
    Node,
    StreamContext,
    Wrapper,
    chunked_by_samples,
    endless_or_unknown,
    fetch_whole,
    fixed_layout,
    inner_state,
    opened,
)
from ...contracts.operator import Operator
from ...contracts.position import State
from ...contracts.recipe import Stage
from ...contracts.stats import Stats
from ...core.errors import ConfigError, StateError, describe
from ...core.seeds import salt_again, stable_hash
from .replay import OperatorPass, Packed
from .runner import FLUSH, LISTED, MADE, Runner, Snapshot, copied


@dataclass(frozen=True, repr=False)
class Apply(Stage):
    name = "apply"
    holds_items = regroups = True
    operator: Operator
    elastic: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.operator, Operator):
            raise ConfigError(f"apply takes an instance of an ss.Operator, not {self.operator!r}")
        try:
            object.__setattr__(self, "operator", copy.deepcopy(self.operator))
        except Exception as error:
            raise ConfigError(
                f"each pass runs a copy of {self.operator_name}, but copy.deepcopy fails: "
                f"{describe(error)}"
            ) from error

    def __repr__(self) -> str:
        return f"apply({self.operator_name}{', elastic=True' if self.elastic else ''})"

    @property
    def operator_name(self) -> str:
        return type(self.operator).__name__

    def node(self, upstream: Node, stats: Stats) -> Node:
        name, shown = self.operator_name, f"apply({self.operator_name})"
        return OperatorNode(upstream, lambda _: self.operator, name, stats, self.elastic, shown)

    def makes(self) -> tuple[str, ...] | None:
        return () if self.elastic else None


class OperatorNode(Wrapper):
    """Runs what `make` gives for a seed. Its `settings` may change between two runs."""

    def __init__(
        self,
        upstream: Node,
        make: Callable[[int], Operator],
        name: str,
        stats: Stats,
        elastic: bool = True,
        shown: str = "",
        settings: Any = None,
    ) -> None:
        super().__init__(upstream)
        self._make, self._name, self._elastic, self._settings = make, name, elastic, settings
        self._stats = stats.add_stage(shown or name)

    def open(self, context: StreamContext, state: State) -> Chunks:
        new_runner = functools.partial(self._runner, context)
        tuning = stable_hash(ascii(self.tuning()))
        if state and self._elastic and (saved := Packed.of(state)).tuning != tuning:
            # A replay would go another way, so what was held is pushed anew, as after a rescale.
            state = _to_push(saved.waiting or (), state["epoch"], inner_state(state, -1))
        with opened(self.upstream, context, inner_state(state)) as chunks:
            run = OperatorPass(self.upstream, new_runner, self._elastic, context, state, tuning)
            items = run.items(itertools.chain.from_iterable(chunks))
            yield from chunked_by_samples(items, self.chunk_items)

    def _runner(self, context: StreamContext, epoch: int) -> Runner:
        salt = stable_hash(replace(context, epoch=epoch).salt, "apply", context.reader)
        return Runner(self._make(salt), self._name, self._elastic, salt, self._stats)

    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        chains = _longest_chains([call for kind, call, _ in addresses if kind == MADE])
        needed = [each for chain in chains for each in _inputs_of(chain)]
        for kind, inner, _ in addresses:
            needed += [] if kind == MADE else inner if kind == LISTED else [inner]
        found = fetch_whole(self.upstream, context, needed)
        wanted = set(addresses)
        made = {
            address: item
            for chain in chains
            for address, item in self._made_again(chain, found, context)
            if address in wanted
        }
        if any(address[0] == MADE and address not in made for address in addresses):
            raise StateError(f"{self._name} does not yield again what it did before")
        return [made.get(address) or _pushed_again(address, found) for address in addresses]

    def _made_again(
        self, chain: list[Shared], found: Mapping[Address, Item], context: StreamContext
    ) -> Iterator[tuple[Address, Item]]:
        runner = self._runner(context, context.epoch)
        runner.restore(Snapshot(*chain[0].content[1]), found)
        for call in chain[1:]:
            cause = call.content[1]
            for item in runner.flush() if cause == FLUSH else runner.push(found[cause]):
                if item.address[0] == MADE:
                    yield (MADE, call, item.address[2]), item

    def length(self, context: StreamContext) -> float:
        why = f"{self._name} may give any number of items"
        return endless_or_unknown(self.upstream, context, why)

    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        begun = [state for state in states if isinstance(state, dict)]
        waiting = [Packed.of(state).waiting for state in begun]
        if not self._elastic or None in waiting:
            raise fixed_layout(f"{self._name} has no elastic=True, so it")
        inner = self.upstream.rescale([inner_state(state, 1) for state in states], context)
        held = [
            address
            for state, addresses in zip(begun, waiting)
            for address in addresses or ()
            if state["epoch"] == context.epoch
        ]
        # Neighbours stay together, so that each rank opens few parts to read them again.
        first, stop = (
            len(held) * n // context.world_size for n in (context.rank, context.rank + 1)
        )
        return _to_push(tuple(held[first:stop]), context.epoch, inner)

    def signature(self) -> Any:
        return {"apply": self._name, "of": self.upstream.signature()}

    def tuning(self) -> Any:
        return self._settings, self.upstream.tuning()


def _to_push(held: tuple[Address, ...], epoch: int, inner: State) -> State:
    return Packed(dealt=held, waiting=held).dump(epoch, inner, inner)


def _longest_chains(calls: list[Shared]) -> list[list[Shared]]:
    """For each snapshot that these calls follow: the snapshot, and all calls up to the last."""
    chains: dict[Shared, list[Shared]] = {}
    for call in dict.fromkeys(calls):
        chain = [call]
        while (earlier := chain[-1].content[0]) is not None:
            chain.append(earlier)
        chains[chain[-1]] = max(chains.get(chain[-1], []), chain[::-1], key=len)
    return list(chains.values())


def _inputs_of(chain: list[Shared]) -> list[Address]:
    held = [address for address, _, _ in Snapshot(*chain[0].content[1]).held]
    return held + [call.content[1] for call in chain[1:] if call.content[1] != FLUSH]


def _pushed_again(address: Address, found: Mapping[Address, Item]) -> Item:
    kind, inner, times = address
    members = [found[each] for each in (inner if kind == LISTED else [inner])]
    if not (members := [each for each in members if each.value is not None]):
        return gone()
    first = members[0]
    value = [each.value for each in members] if kind == LISTED else first.value
    item = Item(copied(value), first.url, first.key, salt_again(first.salt, times), None)
    item.count = sum(each.count for each in members)
    item.rows = None if kind == LISTED or times else first.rows
    return item
