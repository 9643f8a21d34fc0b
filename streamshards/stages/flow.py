"""Stages that act on the stream as a whole. They hold settings; `order` does the work."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import check_callable, check_int
from .base import Stage


@dataclass(frozen=True, repr=False)
class Shuffle(Stage):
    name = "shuffle"
    buffer: int
    open_shards: int = 16

    def __post_init__(self) -> None:
        check_int("buffer", self.buffer)
        check_int("open_shards", self.open_shards)


@dataclass(frozen=True, repr=False)
class Repeat(Stage):
    name = "repeat"
    epochs: int | None = None

    def __post_init__(self) -> None:
        if self.epochs is not None:
            check_int("epochs", self.epochs)


@dataclass(frozen=True, repr=False)
class Take(Stage):
    name = "take"
    n: int

    def __post_init__(self) -> None:
        check_int("n", self.n, 0)


@dataclass(frozen=True, repr=False)
class Compose(Stage):
    name = "compose"
    stage: Callable[[Iterator[Any]], Iterable[Any]]

    def __post_init__(self) -> None:
        check_callable("stage", self.stage)
