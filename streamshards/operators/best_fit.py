"""The `pack` stage, which chooses the samples that share a row."""

import bisect
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..contracts.node import Node
from ..contracts.operator import Operator
from ..contracts.recipe import Recipe, Stage
from ..contracts.stats import Stats
from ..core.errors import ConfigError, check_choice, check_int
from ..transforms.batching.packed_rows import ROW_FIELDS, JoinRow, StripPadding, fill_values
from ..transforms.chat.stage import chats_of, picture_fields_of
from ..transforms.chat.waiting import MOST_BYTES, bytes_in, with_pixels_deferred
from .bucket import PATIENCE
from .custom.apply import OperatorNode


@dataclass(frozen=True, repr=False)
class Pack(Stage):
    name = "pack"
    needs_samples = holds_items = regroups = True
    length: int
    fields: tuple[str, ...] = ("input_ids",)
    fill: Mapping[str, float] | None = None
    too_long: str = "error"
    hold: int = 1000
    has_pixels: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        check_int("length", self.length)
        check_int("hold", self.hold)
        check_choice("too_long", self.too_long, "error", "cut")
        if not self.fields:
            raise ConfigError("fields must name the tokens, and any other field that has as many")
        if made := {*self.fields} & {*ROW_FIELDS, "attention_mask"}:
            raise ConfigError(f"pack() makes or removes {sorted(made)}, so leave it out of fields")
        object.__setattr__(self, "fill", fill_values(self.fields, self.fill))

    def check_after(self, recipe: Recipe) -> None:
        super().check_after(recipe)
        if recipe.has(Pack):
            raise ConfigError("the samples are packed already")

    def joined_to(self, before: list[Stage], recipe: Recipe) -> list[Stage]:
        fill, is_chat = dict(self.fill or {}), bool(chats_of(recipe))
        pictures = picture_fields_of(recipe)
        strip = StripPadding(self.length, fill, self.too_long == "cut", is_chat, pictures)
        join = JoinRow(self.length, fill, is_chat)
        if not pictures:
            return [*before, strip, self, join]
        before, pixels = with_pixels_deferred(before)
        return [*before, strip, dataclasses.replace(self, has_pixels=True), pixels, join]

    def node(self, upstream: Node, stats: Stats) -> Node:
        settings = self.length, self.fields[0], self.hold
        node = OperatorNode(
            upstream,
            lambda _: BestFit(*settings, self.has_pixels),
            self.name,
            stats,
            settings=settings,
        )
        if self.has_pixels:
            node.chunk_items = 1
        return node

    def makes(self) -> tuple[str, ...]:
        return ROW_FIELDS


def pack_of(
    recipe: Recipe, length: int, fields: tuple[str, ...], fill: Any, too_long: str, hold: int
) -> Pack:
    """After `chat`, its fields are packed whether they are named or not."""
    if (chats := chats_of(recipe)) and isinstance(fill, Mapping | None):
        fields = tuple(dict.fromkeys(("input_ids", "labels", *fields)))
        fill = {"input_ids": chats[0].engine.pad_id, **(fill or {})}
    return Pack(length, fields, fill, too_long, hold)


class BestFit(Operator):
    """A row begins with the oldest sample, and then always takes the longest that still fits.

    Pictures make samples long and alike in length, and that rule would leave 6% of their rows
    empty. So with `has_pixels`, those below half a row are chosen together, to fill it best.
    """

    def __init__(self, length: int, field: str, hold: int, has_pixels: bool = False) -> None:
        self._length, self._field, self._hold, self._arrivals = length, field, hold, 0
        self._has_pixels, self._bytes = has_pixels, 0
        self._pool: dict[int, Any] = {}  # by arrival
        self._by_size: list[tuple[int, int]] = []  # the size and minus the arrival, sorted

    def push(self, sample: Any) -> Iterator[list[Any]]:
        self._arrivals += 1
        self._add(self._arrivals, sample)
        age = self._arrivals - next(iter(self._pool))
        if len(self._pool) > self._hold or age >= PATIENCE * self._hold:
            yield self._row()
        while self._bytes > MOST_BYTES:
            yield self._row()

    def flush(self) -> Iterator[list[Any]]:
        while self._pool:
            yield self._row()

    def state_dict(self) -> Any:
        return self._arrivals, list(self._pool), list(self._pool.values())

    def load_state_dict(self, state: Any) -> None:
        self._arrivals, arrivals, samples = state
        for arrival, sample in zip(arrivals, samples):
            self._add(arrival, sample)

    def _add(self, arrival: int, sample: Any) -> None:
        self._pool[arrival] = sample
        self._bytes += self._has_pixels and bytes_in(sample)
        bisect.insort(self._by_size, (len(sample[self._field]), -arrival))

    def _row(self) -> list[Any]:
        arrival, oldest = next(iter(self._pool.items()))
        end = bisect.bisect(self._by_size, (len(oldest[self._field]), -arrival))
        room, chosen = self._length, []
        while end:
            size, key = self._by_size.pop(end - 1)
            room -= size
            chosen.append(-key)
            end = bisect.bisect(self._by_size, (room, 0))
            if self._has_pixels and end and 2 * self._by_size[end - 1][0] <= self._length:
                places = _fullest([size for size, _ in self._by_size[:end]], room)
                chosen += [-self._by_size.pop(place)[1] for place in reversed(places)]
                break
        row = [self._pool.pop(arrival) for arrival in sorted(chosen)]
        self._bytes -= self._has_pixels and bytes_in(row)
        return row


def _fullest(sizes: list[int], room: int) -> list[int]:
    """The places of those that come nearest to `room`. The short ones are kept for later rows."""
    reached = [1]  # by the last n sizes, with a bit for each sum
    for size in reversed(sizes):
        reached.append((reached[-1] | reached[-1] << size) & ((2 << room) - 1))
        if reached[-1] >> room:
            break
    total, places = reached.pop().bit_length() - 1, []
    for place in range(len(sizes) - len(reached), len(sizes)):
        if not reached.pop() >> total & 1:
            total -= sizes[place]
            places.append(place)
    return places
