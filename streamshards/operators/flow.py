"""Stages that act on the stream as a whole. They hold settings; `order` does the work."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..core.errors import check_callable, check_int
from ..core.operation import Operation


@dataclass(frozen=True, repr=False)
class Shuffle(Operation):
    name = "shuffle"
    buffer: int
    open_shards: int = 16

    def __post_init__(self) -> None:
        check_int("buffer", self.buffer)
        check_int("open_shards", self.open_shards)


@dataclass(frozen=True, repr=False)
class Repeat(Operation):
    name = "repeat"
    epochs: int | None = None

    def __post_init__(self) -> None:
        if self.epochs is not None:
            check_int("epochs", self.epochs)


@dataclass(frozen=True, repr=False)
class Take(Operation):
    name = "take"
    n: int

    def __post_init__(self) -> None:
        check_int("n", self.n, 0)


@dataclass(frozen=True, repr=False)
class Compose(Operation):
    name = "compose"
    stage: Callable[[Iterator[Any]], Iterable[Any]]

    def __post_init__(self) -> None:
        check_callable("stage", self.stage)
