"""One copy of an operator, with a record of the items that it was given.

An output's address is one of these:

- `(PUSHED, address, times)`, for a pushed item that has left `times` times before;
- `(LISTED, addresses, times)`, for a list of pushed items;
- `(MADE, call, number)`, for any other value. `call` is a chain of the pushes since a snapshot,
  from which the operator can make the value again.
"""

import copy
import math
import reprlib
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...contracts.address import Address, Shared
from ...contracts.item import Item
from ...contracts.operator import Operator
from ...contracts.stats import StageStats
from ...core.errors import (
    BrokenPromiseError,
    ConfigError,
    DataError,
    StateError,
    StreamShardsError,
    describe,
)
from ...core.seeds import salt_again, scramble
from .outline import filled, outline_of

PUSHED, LISTED, MADE = range(3)
FLUSH = "flush"  # stands in a chain of calls where a push has its item's address


class Leftover(list[Any]):
    """A list that leaves before it is full."""


@dataclass(eq=False, slots=True)
class PushedItem:
    """What is known of a pushed item, without its value. `count` is 0 once it is counted."""

    url: str
    key: str | None
    salt: int
    address: Address
    count: int
    rows: tuple[int, int] | None
    times_left: int = 0
    left_at: float = math.inf  # the number of the output in which it first left
    shard_ended: bool = False


class Snapshot(NamedTuple):
    """An operator between two calls. `held` has the address, times left and count of each item."""

    outline: Any
    size: int
    held: tuple[tuple[Address, int, int], ...]
    keys: int
    salt: int
    made: int
    spare: int


class Runner:
    def __init__(
        self, operator: Operator, name: str, elastic: bool, salt: int, stats: StageStats
    ) -> None:
        self._operator, self._elastic, self._stats = copy.deepcopy(operator), elastic, stats
        self._original, self.name = operator, name
        # Values are kept until the next snapshot, so that no other object can take their ids.
        self._pushed: dict[int, tuple[Any, list[PushedItem]]] = {}
        self._call: Shared | None = None
        self._salt, self._made = salt, 0
        self._spare = 0  # samples that are used up, for which the next new value stands
        self.pushes: list[PushedItem] = []  # held at the last snapshot, or pushed since
        self._claimed = 0  # how many of them new values stand for already
        self.outputs = 0
        self.trail = 0  # a digest of what went in and out since the last snapshot

    def push(self, item: Item) -> Iterator[Item]:
        self._stats.items += 1
        self._note(item)
        self.trail = digest_of([item.key], self.trail)
        return self._outputs(lambda: self._operator.push(item.value), item.address, item)

    def flush(self) -> Iterator[Item]:
        return self._outputs(self._operator.flush, FLUSH, Item(None, self.name, None, 0, None))

    def snapshot(self) -> tuple[Snapshot, int]:
        """Also forgets the items that are no longer held, and gives the number of dropped ones."""
        held: dict[PushedItem, int] = {}
        values: list[Any] = []

        def number_of(value: Any) -> int | None:
            if id(value) not in self._pushed:
                return None
            # Equal small numbers and strings may be one object, that was pushed several times.
            pushes = self._pushed[id(value)][1]
            waiting = (each for each in pushes if each not in held and not each.times_left)
            push = next(waiting, pushes[-1])
            if push not in held:
                held[push] = len(held)
                values.append(value)
            return held[push]

        outline, size = outline_of(self._state(), number_of, self.name)
        gone = sum(push.count for push in self.pushes if push not in held)
        gone, self._spare = gone + self._spare, 0
        if not self._elastic and (self._made or not self.outputs):
            gone, self._spare = 0, gone
        records = tuple([(each.address, each.times_left, each.count) for each in held])
        keys = digest_of(each.key for each in held)
        saved = Snapshot(outline, size, records, keys, self._salt, self._made, self._spare)
        self._start_from(saved, list(held), values)
        return saved, gone

    def restore(self, saved: Snapshot, found: Mapping[Address, Item]) -> None:
        items = [found[address] for address, _, _ in saved.held]
        if digest_of(item.key for item in items) != saved.keys:
            raise StateError(f"the data changed: {self.name} held other samples than it gets back")
        values = [copied(item.value) for item in items]
        pushes = [
            PushedItem(
                item.url,
                item.key,
                item.salt,
                address,
                count,
                item.rows,
                times,
                0 if times else math.inf,
            )
            for item, (address, times, count) in zip(items, saved.held)
        ]
        self._salt, self._made, self._spare = saved.salt, saved.made, saved.spare
        self._start_from(saved, pushes, values)
        self._operator.load_state_dict(filled(saved.outline, values))

    def uncounted(self) -> int:
        """The samples that no output stands for."""
        return self._spare + sum(push.count for push in self.pushes)

    def end_shard(self) -> None:
        for push in self.pushes:
            push.shard_ended = True

    def _state(self) -> Any:
        state = self._operator.state_dict()
        if type(self._operator).state_dict is not Operator.state_dict:
            return state
        # What is still as it was made is a setting, and the resumed run may have another.
        made_with = vars(self._original)
        return {
            name: each for name, each in state.items() if each is not made_with.get(name, state)
        }

    def _start_from(self, saved: Snapshot, pushes: list[PushedItem], values: list[Any]) -> None:
        self.pushes, self.trail, self._call, self._pushed = pushes, 0, Shared((None, saved)), {}
        self._claimed = 0
        for push, value in zip(pushes, values):
            self._pushed.setdefault(id(value), (value, []))[1].append(push)

    def _note(self, item: Item) -> None:
        self.pushes.append(
            push := PushedItem(item.url, item.key, item.salt, item.address, item.count, item.rows)
        )
        self._pushed.setdefault(id(item.value), (item.value, []))[1].append(push)

    def _outputs(
        self, call: Callable[[], Iterable[Any]], cause: Address, last: Item
    ) -> Iterator[Item]:
        self._call = Shared((self._call, cause))
        start = time.perf_counter()
        try:
            given = call()
            if isinstance(given, Mapping | str | bytes):
                raise TypeError(f"it must yield its items, but returned {reprlib.repr(given)}")
            for number, value in enumerate(() if given is None else given):
                if isinstance(value, Exception):
                    raise value
                if value is not None:
                    item = self._output(value, number, last)
                    self._stats.seconds += time.perf_counter() - start
                    yield item
                    start = time.perf_counter()
        except StreamShardsError:
            raise
        except Exception as error:
            remedy = "The operator may be left half changed, so on_error does not skip this."
            raise DataError(last.url, last.key, self.name, describe(error), remedy) from error
        self._stats.seconds += time.perf_counter() - start

    def _output(self, value: Any, number: int, last: Item) -> Item:
        self.outputs += 1
        is_list = id(value) not in self._pushed and type(value) in (list, Leftover) and bool(value)
        members = value if is_list else [value]
        if not all(id(each) in self._pushed for each in members):
            return self._new_value(value, number, last)
        pushes = list(map(self._let_go, members))
        first, times = pushes[0], pushes[0].times_left - 1
        inner = tuple([each.address for each in pushes]) if is_list else first.address
        address = LISTED if is_list else PUSHED, inner, times
        item = Item(
            copied(value), first.url, first.key, salt_again(first.salt, times), None, address
        )
        item.count = _claim(pushes)
        item.rows = None if is_list or times else first.rows
        self.trail = digest_of((each.key for each in pushes), self.trail + 1)
        return item

    def _let_go(self, value: Any) -> PushedItem:
        pushes = self._pushed[id(value)][1]
        push = next((each for each in pushes if not each.times_left), pushes[-1])
        if push.times_left and self._elastic:
            raise self._broken(f"the item with key {push.key!r} leaves a second time")
        if push.shard_ended:
            raise ConfigError(
                f"{self.name} yields key {push.key!r} after its shard has ended; under "
                "by_shard(), flush() must leave the operator empty"
            )
        push.times_left += 1
        push.left_at = min(push.left_at, self.outputs)
        return push

    def _new_value(self, value: Any, number: int, last: Item) -> Item:
        if self._elastic:
            raise self._broken(
                f"it yields {reprlib.repr(value)}, which is neither a pushed item nor a list of "
                "them, or has an item that state_dict() left out"
            )
        url, key = last.url, last.key
        if isinstance(value, dict) and isinstance(value.get("__key__"), str):
            url, key = str(value.get("__url__", url)), value["__key__"]
        self._made += 1
        salt = scramble(self._salt, self._made)
        item = Item(copied(value), url, key, salt, None, (MADE, self._call, number))
        item.count = self._spare + _claim(self.pushes[self._claimed :])
        self._spare, self._claimed = 0, len(self.pushes)
        self.trail = digest_of([key], self.trail + 1)
        return item

    def _broken(self, how: str) -> StateError:
        return BrokenPromiseError(f"{self.name} is applied with elastic=True, but {how}")


def _claim(pushes: list[PushedItem]) -> int:
    total = 0
    for push in pushes:
        total, push.count = total + push.count, 0
    return total


def copied(value: Any) -> Any:
    """Later stages change dicts in place, and the operator may still hold them."""
    if type(value) in (list, Leftover):
        return type(value)(map(copied, value))
    return copy.copy(value) if isinstance(value, dict) else value


def digest_of(keys: Iterable[str | None], start: int = 0) -> int:
    return zlib.crc32(ascii(list(keys)).encode(), start & 0xFFFFFFFF)
