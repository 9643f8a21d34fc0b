"""The `batch` stage, which gathers the samples that `Stack` then makes into one batch."""

import copy
import itertools
import math
import numbers
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ..contracts.address import Address
from ..contracts.item import Chunk, Item, gone
from ..contracts.node import (
    Chunks,
    Node,
    StreamContext,
    Wrapper,
    fetch_whole,
    opened,
    unknown_length,
)
from ..contracts.operator import Operator
from ..contracts.position import Position, State
from ..contracts.recipe import Recipe, Stage
from ..contracts.stats import Stats
from ..core.errors import (
    BadData,
    ConfigError,
    bad_sample,
    check_callable,
    check_choice,
    check_int,
    describe,
)
from ..transforms.batching.padding import Padding
from ..transforms.batching.stacking import Group, check_collate, stack_for

# Dropped samples ride along with the next batch, unless it takes this many to come.
_MOST_RIDERS = 256
Budget: TypeAlias = Literal["sum", "padded"]


@dataclass(frozen=True, repr=False)
class Batch(Stage):
    name = "batch"
    needs_samples = holds_items = makes_batches = True
    size: int
    drop_last: bool = False
    collate: Callable[[list[Any]], Any] | None = None
    pad: tuple[Padding, ...] = ()
    cost: Callable[[Any], float] | None = None
    budget: Budget = "sum"

    def __post_init__(self) -> None:
        check_int("size", self.size)
        check_collate("collate", self.collate, self.pad)
        check_cost(self.cost, self.budget)

    def joined_to(self, before: list[Stage], recipe: Recipe) -> list[Stage]:
        return [*before, self, stack_for(recipe, self.collate, self.pad)]

    def node(self, upstream: Node, stats: Stats) -> Node:
        return BatchNode(upstream, self, stats)

    @property
    def takes_rows(self) -> bool:
        return not (self.collate or self.cost)


def check_cost(cost: Any, budget: Budget) -> None:
    check_choice("budget", budget, "sum", "padded")
    if cost is not None:
        check_callable("cost", cost)
    elif budget == "padded":
        raise ConfigError('budget="padded" needs cost=, which gives the length of a sample')


def total_with(price: float, spent: float, count: int, budget: Budget) -> float:
    """What `count` samples that have cost `spent` will cost with one more."""
    if budget == "sum" or not count:
        return spent + price
    return max(price * (count + 1), spent + spent / count)


class Gather(Operator):
    """Lists of neighbouring samples that cost at most `size`."""

    def __init__(self, size: int, cost: Callable[[Any], float] | None, budget: Budget) -> None:
        self.size, self.cost, self.budget = size, cost, budget
        self.samples: list[Any] = []
        self.spent: float = 0

    def push(self, sample: Any) -> Iterator[list[Any]]:
        price = checked_cost(self.cost(sample)) if self.cost else 1
        spent = total_with(price, self.spent, len(self.samples), self.budget)
        if spent > self.size:
            yield from self.flush()
            spent = price
        self.samples.append(sample)
        self.spent = spent
        if self.spent >= self.size:
            yield from self.flush()

    def flush(self) -> Iterator[list[Any]]:
        samples, self.samples, self.spent = self.samples, [], 0
        if samples:
            yield samples


def checked_cost(cost: Any) -> float:
    if not isinstance(cost, numbers.Real) or not float(cost) >= 0:
        raise BadData(f"cost must return a number of at least 0, not {cost!r}")
    return float(cost)


def filled(samples: list[Any], size: int, spare: Sequence[Any] = ()) -> list[Any]:
    """The samples, then the spare ones, then the samples again."""
    return list(itertools.islice(itertools.chain(samples, spare, itertools.cycle(samples)), size))


class _Lookahead:
    """The items of a stream, of which the next values can be seen without taking them."""

    def __init__(self, chunks: Chunks) -> None:
        self._items = itertools.chain.from_iterable(chunks)
        self._ahead: deque[Item] = deque()
        self._failure: Exception | None = None

    def __iter__(self) -> Iterator[Item]:
        for item in self._items:
            yield item
            while self._ahead:
                yield self._ahead.popleft()
        if self._failure:
            raise self._failure

    def next_values(self, count: int) -> list[Any]:
        values = [item.value for item in self._ahead if item.value is not None]
        try:
            while len(values) < count and len(self._ahead) < 100 * count + _MOST_RIDERS:
                self._ahead.append(item := next(self._items))
                values += [] if item.value is None else [item.value]
        except StopIteration:
            pass
        except Exception as error:  # it belongs to the next epoch
            self._failure = error
        return [copy.copy(value) for value in values[:count]]


class BatchNode(Wrapper):
    """`Gather` keeps the order, so a batch's position is that of its last sample.

    Nothing is added to the state, which therefore resumes at any batch size.
    """

    def __init__(self, upstream: Node, batch: Batch, stats: Stats) -> None:
        super().__init__(upstream)
        self._batch, self._stats = batch, stats

    def open(self, context: StreamContext, state: State) -> Chunks:
        gather = Gather(self._batch.size, self._batch.cost, self._batch.budget)
        out: Chunk = []
        members: list[Item] = []
        before: Position | None = None
        latest: Position | None = None

        def let_out(lists: Iterable[list[Any]], spare: Sequence[Any] = ()) -> None:
            for samples in lists:
                position = before if len(samples) < len(members) else latest
                out.append(self._group(members[: len(samples)], position, context, spare))
                del members[: len(samples)]

        def flush(ahead: _Lookahead | None) -> None:
            rest = list(gather.flush())
            if rest and (context.filler or not self._batch.drop_last):
                # Where the stream goes on, its next samples pad better than the batch's own.
                lacking = self._lacking(members, context)
                let_out(rest, ahead.next_values(lacking) if ahead and lacking else ())
            self._stats.dropped += sum(member.count for member in members)
            members.clear()

        with opened(self.upstream, context, state) as chunks:
            for item in (items := _Lookahead(chunks)):
                if item.boundary:
                    flush(items)
                if item.position is not None:
                    before, latest = latest, item.position
                if item.value is not None:
                    try:
                        lists = list(gather.push(item.value))
                    except Exception as error:
                        item.fail(bad_sample(item.url, item.key, "batch", describe(error)), error)
                    else:
                        members.append(item)
                        if not lists:
                            continue
                        let_out(lists)
                if item.value is None:
                    item.position = None if members else item.position
                    out.append(item)
                if out[-1].value or item.boundary or len(out) >= _MOST_RIDERS:
                    yield out
                    out = []
        flush(None)
        yield out

    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        found = fetch_whole(self.upstream, context, itertools.chain.from_iterable(addresses))
        groups = [
            [found[each] for each in group if found[each].value is not None] for group in addresses
        ]
        return [self._group(members, None, context) if members else gone() for members in groups]

    def _group(
        self,
        members: list[Item],
        position: Position | None,
        context: StreamContext,
        spare: Sequence[Any] = (),
    ) -> Item:
        samples = [member.value for member in members]
        if lacking := self._lacking(members, context):
            samples = filled(samples, self._batch.size, spare)
            self._stats.padded_rows += 0 if context.filler else lacking
        first, address = members[0], tuple([member.address for member in members])
        group = Group(samples, 0 if context.filler else len(members))
        item = Item(group, first.url, first.key, first.salt, position, address)
        item.count = sum(member.count for member in members)
        item.rows = len(members), len(samples)
        return item

    def _lacking(self, members: list[Item], context: StreamContext) -> int:
        return self._batch.size - len(members) if context.pad and not self._batch.cost else 0

    def length(self, context: StreamContext) -> float:
        samples, size = self.upstream.length(context), self._batch.size
        if samples == math.inf:
            return samples
        if self._batch.cost:
            raise unknown_length("batches close on a cost")
        return samples // size if self._batch.drop_last else -(-samples // size)

    def tuning(self) -> Any:
        size = self._batch.size
        return size if self._batch.budget == "sum" else [size, "padded"], self.upstream.tuning()
