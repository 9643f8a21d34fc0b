"""A user's own stage from iterator to iterator."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..contracts.item import Chunk, Item
from ..contracts.node import Chunks, Node, StreamContext, Wrapper, endless_or_unknown, opened
from ..contracts.position import State
from ..contracts.recipe import Stage
from ..contracts.stats import Stats
from ..core.errors import DataError, StateError, StreamShardsError, check_callable, describe

_MOST_RIDERS, _MOST_ERRORS_IN_A_ROW = 256, 10_000
CANNOT_RESUME = (
    "a compose() stage may hold samples back, so the position is not known; "
    "write it as an ss.Operator and use apply() in a pipeline that must resume"
)


@dataclass(frozen=True, repr=False)
class Compose(Stage):
    name = "compose"
    stage: Callable[[Iterator[Any]], Iterable[Any]]

    def __post_init__(self) -> None:
        check_callable("stage", self.stage)

    def node(self, upstream: Node, stats: Stats) -> Node:
        return ComposeNode(upstream, self.stage)

    def makes(self) -> None:
        return None


class _Unknown:
    def settle(self) -> None:
        pass

    def dump(self) -> State:
        raise StateError(CANNOT_RESUME)


class ComposeNode(Wrapper):
    """The stage is called anew after each boundary, so that nothing crosses one."""

    def __init__(self, upstream: Node, stage: Callable[[Iterator[Any]], Iterable[Any]]) -> None:
        super().__init__(upstream)
        self._stage = stage

    def open(self, context: StreamContext, state: State) -> Chunks:
        with opened(self.upstream, context, state) as chunks:
            items = itertools.chain.from_iterable(chunks)
            while True:
                inputs = _Inputs(items, context)
                try:
                    for value in self._stage(iter(inputs)):
                        yield [*inputs.take_riders(), inputs.wrap(value)]
                except StreamShardsError:
                    raise
                except Exception as error:
                    remedy = "The key is that of the last sample given to the stage."
                    place = inputs.last.url, inputs.last.key
                    raise DataError(*place, "compose", describe(error), remedy) from error
                if context.by_shard:
                    for _ in inputs:
                        pass
                yield inputs.take_riders()
                if not inputs.at_boundary:
                    return

    def length(self, context: StreamContext) -> float:
        why = "a compose() stage may give any number of items"
        return endless_or_unknown(self.upstream, context, why)


class _Inputs:
    """Gives the stage the values, and keeps everything else aside as riders."""

    def __init__(self, items: Iterator[Item], context: StreamContext) -> None:
        self._items, self._context = items, context
        self._riders: Chunk = []
        self._outputs = self._errors_in_a_row = 0
        self.last = Item(None, "", None, context.salt, None)
        self.at_boundary = False

    def __iter__(self) -> Iterator[Any]:
        for item in () if self.at_boundary else self._items:
            self._context.scope.check()
            if item.position is not None:
                item.position.settle()
            if item.value is not None:
                self.last, self._errors_in_a_row = item, 0
                yield item.value
                continue
            # The budget is judged only once the stage gives something, which may be never.
            self._errors_in_a_row += item.error is not None
            hopeless = self._errors_in_a_row > _MOST_ERRORS_IN_A_ROW
            if item.error and (hopeless or not self._context.skipping):
                raise item.error
            item.position = _Unknown()
            self._ride(item)
            if item.boundary:
                self.at_boundary = True
                return

    def _ride(self, item: Item) -> None:
        if len(self._riders) > _MOST_RIDERS and not (item.error or item.boundary):
            previous = self._riders[-1]
            if not previous.error:
                previous.count += item.count
                return
        self._riders.append(item)

    def take_riders(self) -> Chunk:
        riders, self._riders = self._riders, []
        return riders

    def wrap(self, value: Any) -> Item:
        url, key = self.last.url, self.last.key
        if isinstance(value, dict) and isinstance(value.get("__key__"), str):
            url, key = str(value.get("__url__", url)), value["__key__"]
        # Counted into the salt, since several outputs may carry one key.
        self._outputs += 1
        return Item(value, url, key, self.last.salt + self._outputs, _Unknown())
