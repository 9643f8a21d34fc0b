"""`batch(by=)`: only samples of one bucket share a batch."""

import dataclasses
import reprlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..contracts.address import Address
from ..contracts.item import Item
from ..contracts.node import Chunks, Node, StreamContext, Wrapper, one_value_each, opened
from ..contracts.operator import Operator
from ..contracts.position import State
from ..contracts.recipe import Recipe, Stage
from ..contracts.stats import Stats
from ..contracts.transform import StageContext, Transform
from ..core.errors import BadData, ConfigError, check_int, check_names
from ..core.members import missing
from ..transforms.batching.padding import Padding
from ..transforms.batching.stacking import Group, check_collate, stack_for
from ..transforms.chat.stage import picture_fields_of
from ..transforms.chat.waiting import MOST_BYTES, bytes_in, with_pixels_deferred
from .batch import Budget, check_cost, checked_cost, filled, total_with
from .custom.apply import OperatorNode
from .custom.runner import Leftover

# A sample waits for at most this many times `hold` arrivals.
PATIENCE = 4
_BATCHES_HELD, _HELD_WITH_COST = 16, 1000


@dataclass(frozen=True, repr=False)
class BucketBatch(Stage):
    name = "batch"
    needs_samples = holds_items = regroups = makes_batches = True
    size: int | Mapping[Any, int]
    by: str | Callable[[Any], Any]
    hold: int | None = None
    drop_last: bool = False
    collate: Callable[[list[Any]], Any] | None = None
    pad: tuple[Padding, ...] = ()
    cost: Callable[[Any], float] | None = None
    budget: Budget = "sum"
    has_pixels: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.size, Mapping):
            sizes = {key: check_int(f"size[{key!r}]", each) for key, each in self.size.items()}
            object.__setattr__(self, "size", sizes or check_int("size", sizes))
        else:
            check_int("size", self.size)
        if not callable(self.by) and not (isinstance(self.by, str) and check_names("by", self.by)):
            raise ConfigError(f"by takes a field's name or a function, not {self.by!r}")
        if self.hold is not None:
            check_int("hold", self.hold)
        check_collate("collate", self.collate, self.pad)
        check_cost(self.cost, self.budget)

    def joined_to(self, before: list[Stage], recipe: Recipe) -> list[Stage]:
        label = _Label(self.size, self.by, self.cost)
        stack = stack_for(recipe, self.collate, self.pad)
        if not picture_fields_of(recipe):
            return [*before, label, self, stack]
        before, pixels = with_pixels_deferred(before)
        return [*before, label, dataclasses.replace(self, has_pixels=True), pixels, stack]

    def node(self, upstream: Node, stats: Stats) -> Node:
        largest = max(self.size.values()) if isinstance(self.size, Mapping) else self.size
        hold = self.hold or (_HELD_WITH_COST if self.cost else _BATCHES_HELD * largest)
        lists = OperatorNode(
            upstream,
            lambda _: Buckets(hold, self.budget, self.has_pixels),
            "batch(by=)",
            stats,
            settings=[self.size, hold, *["padded"] * (self.budget == "padded")],
        )
        if self.has_pixels:
            lists.chunk_items = 1
        return BucketNode(lists, self, stats)


class Labelled(NamedTuple):
    """A sample, and all that `Buckets` needs to know of it."""

    sample: Any
    bucket: Hashable
    cost: float
    budget: int


@dataclass(frozen=True, repr=False)
class _Label(Transform):
    """Users' functions run here, in the pool, where a failure is one bad sample."""

    name = "batch"
    size: int | Mapping[Any, int]
    by: str | Callable[[Any], Any]
    cost: Callable[[Any], float] | None

    def apply(self, value: Any, item: Item, context: StageContext) -> Labelled:
        if callable(self.by):
            bucket = _as_key(self.by(value))
        elif isinstance(value, Mapping) and self.by in value:
            bucket = _as_key(value[self.by])
        else:
            raise missing(f"field {self.by!r}", value if isinstance(value, Mapping) else {})
        budget = self.size.get(bucket) if isinstance(self.size, Mapping) else self.size
        if budget is None:
            raise ConfigError(f"the sizes given to batch() have none for bucket {bucket!r}")
        return Labelled(value, bucket, checked_cost(self.cost(value)) if self.cost else 1, budget)

    @property
    def runs_user_code(self) -> bool:
        return callable(self.by) or self.cost is not None


def _as_key(value: Any) -> Hashable:
    """Tensors would be compared by identity, and NaN equals nothing."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return tuple(map(_as_key, value))
    if not isinstance(value, Hashable) or value != value:
        raise BadData(f"by must give a number, a text or a tuple, not {reprlib.repr(value)}")
    return value


class Buckets(Operator):
    def __init__(self, hold: int, budget: Budget = "sum", counts_bytes: bool = False) -> None:
        self._hold, self._budget, self._arrivals, self._held = hold, budget, 0, 0
        self._counts_bytes, self._bytes = counts_bytes, 0
        self._groups: dict[Hashable, _Waiting] = {}  # the oldest first

    def push(self, item: Labelled) -> Iterator[list[Labelled]]:
        self._arrivals += 1
        group = self._groups.get(item.bucket)
        if group and self._total(group, item) > item.budget:
            yield self._let_out(item.bucket)
        if self._add(item, self._arrivals) >= item.budget:
            yield self._let_out(item.bucket)
        while self._groups:
            bucket, oldest = next(iter(self._groups.items()))
            has_room = self._held <= self._hold and self._bytes <= MOST_BYTES
            if has_room and self._arrivals - oldest.since < PATIENCE * self._hold:
                break
            yield Leftover(self._let_out(bucket))

    def flush(self) -> Iterator[list[Labelled]]:
        for bucket in list(self._groups):
            yield Leftover(self._let_out(bucket))

    def state_dict(self) -> Any:
        return [(self._arrivals - each.since, each.items) for each in self._groups.values()]

    def load_state_dict(self, state: Any) -> None:
        for age, items in state:
            for item in items:
                self._add(item, self._arrivals - age)

    def _add(self, item: Labelled, arrival: int) -> float:
        group = self._groups.setdefault(item.bucket, _Waiting(arrival, []))
        group.spent = self._total(group, item)
        group.items.append(item)
        self._held += 1
        self._bytes += self._counts_bytes and bytes_in(item)
        return group.spent

    def _total(self, group: "_Waiting", item: Labelled) -> float:
        return total_with(item.cost, group.spent, len(group.items), self._budget)

    def _let_out(self, bucket: Hashable) -> list[Labelled]:
        items = self._groups.pop(bucket).items
        self._held -= len(items)
        self._bytes -= self._counts_bytes and bytes_in(items)
        return items


@dataclass(slots=True)
class _Waiting:
    since: int
    items: list[Labelled]
    spent: float = 0


class BucketNode(Wrapper):
    """Drops or fills the short lists of `Buckets`, and takes the labels off."""

    def __init__(self, upstream: Node, batch: BucketBatch, stats: Stats) -> None:
        super().__init__(upstream)
        self._batch, self._stats = batch, stats
        self._has_batch: dict[Hashable, bool] = {}

    def open(self, context: StreamContext, state: State) -> Chunks:
        drops = self._batch.drop_last and not context.filler

        def finish(item: Item) -> Item:
            if item.boundary:
                self._warn_of_lost_buckets()
            elif drops and item.value is not None:
                is_short = type(item.value) is Leftover
                bucket = item.value[0].bucket
                self._has_batch[bucket] = self._has_batch.get(bucket, False) or not is_short
                if is_short:
                    self._stats.dropped += item.count
                    item.value, item.count = None, 0
            return self._as_group(item, context)

        with opened(self.upstream, context, state) as chunks:
            yield from one_value_each(chunks, finish)
        self._warn_of_lost_buckets()

    def _warn_of_lost_buckets(self) -> None:
        if lost := [bucket for bucket, has_batch in [*self._has_batch.items()] if not has_batch]:
            warnings.warn(
                f"drop_last has dropped every sample of the buckets {reprlib.repr(lost)}, which "
                "never filled a batch; raise hold= or the epoch's length, or keep short batches",
                stacklevel=1,
            )
        self._has_batch = dict.fromkeys(self._has_batch, True)

    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        return [self._as_group(item, context) for item in self.upstream.fetch(context, addresses)]

    def _as_group(self, item: Item, context: StreamContext) -> Item:
        if item.value is not None:
            samples = [each.sample for each in item.value]
            real = len(samples)
            if context.pad and not self._batch.cost:
                samples = filled(samples, item.value[0].budget)
                self._stats.padded_rows += 0 if context.filler else len(samples) - real
            item.value = Group(samples, 0 if context.filler else real)
            item.rows = real, len(samples)
        return item
