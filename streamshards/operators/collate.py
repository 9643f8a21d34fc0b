"""The `collate` stage, for samples that are gathered into lists already."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..contracts.address import Address
from ..contracts.item import Item
from ..contracts.node import Chunks, Node, StreamContext, Wrapper, one_value_each, opened
from ..contracts.position import State
from ..contracts.recipe import Recipe, Stage
from ..contracts.stats import Stats
from ..core.errors import DataError
from ..transforms.batching.padding import Padding
from ..transforms.batching.stacking import Group, Stack, check_collate, stack_for


@dataclass(frozen=True, repr=False)
class Collate(Stage):
    name = "collate"
    needs_samples = holds_items = makes_batches = True
    fn: Callable[[list[Any]], Any] | None = None
    pad: tuple[Padding, ...] = ()

    def __post_init__(self) -> None:
        check_collate("fn", self.fn, self.pad)

    def joined_to(self, before: list[Stage], recipe: Recipe) -> list[Stage]:
        return [*before, self, stack_for(recipe, self.fn, self.pad, _StackList)]

    def node(self, upstream: Node, stats: Stats) -> Node:
        return CollateNode(upstream)


class _StackList(Stack):
    name = "collate"


class CollateNode(Wrapper):
    def open(self, context: StreamContext, state: State) -> Chunks:
        with opened(self.upstream, context, state) as chunks:
            yield from one_value_each(chunks, lambda item: _as_group(item, context))

    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        return [_as_group(item, context) for item in self.upstream.fetch(context, addresses)]


def _as_group(item: Item, context: StreamContext) -> Item:
    samples = item.value
    if isinstance(samples, list) and samples:
        item.value = Group(samples, 0 if context.filler else len(samples))
        item.count, item.rows = max(item.count, len(samples)), (len(samples), len(samples))
    elif samples is not None:
        reason = f"it takes lists of one or more samples, not {reprlib.repr(samples)}"
        remedy = "Put it after an operator that yields lists, or use batch()."
        item.fail(DataError(item.url, item.key, "collate", reason, remedy))
    return item
