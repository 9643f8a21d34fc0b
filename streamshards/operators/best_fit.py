"""The `pack` stage, which chooses the samples that share a row."""

import bisect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..contracts.node import Node
from ..contracts.operator import Operator
from ..contracts.recipe import Recipe, Stage
from ..contracts.stats import Stats
from ..core.errors import ConfigError, check_choice, check_int
from ..transforms.batching.packed_rows import ROW_FIELDS, JoinRow, StripPadding, fill_values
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
        fill = dict(self.fill or {})
        strip = StripPadding(self.length, fill, self.too_long == "cut")
        return [*before, strip, self, JoinRow(self.length, fill)]

    def node(self, upstream: Node, stats: Stats) -> Node:
        settings = self.length, self.fields[0], self.hold
        return OperatorNode(
            upstream, lambda _: BestFit(*settings), self.name, stats, settings=settings
        )

    def makes(self) -> tuple[str, ...]:
        return ROW_FIELDS


class BestFit(Operator):
    """A row begins with the oldest sample, and then always takes the longest that still fits."""

    def __init__(self, length: int, field: str, hold: int) -> None:
        self._length, self._field, self._hold, self._arrivals = length, field, hold, 0
        self._pool: dict[int, Any] = {}  # by arrival
        self._by_size: list[tuple[int, int]] = []  # the size and minus the arrival, sorted

    def push(self, sample: Any) -> Iterator[list[Any]]:
        self._arrivals += 1
        self._add(self._arrivals, sample)
        age = self._arrivals - next(iter(self._pool))
        if len(self._pool) > self._hold or age >= PATIENCE * self._hold:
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
        return [self._pool.pop(arrival) for arrival in sorted(chosen)]
