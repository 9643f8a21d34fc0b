"""What a pipeline is before it runs: an origin, and the operations chained to it."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .limits import DEFAULT_LIMITS, Limits
from .members import Need
from .node import Node
from .operation import Operation
from .stats import PartStats
from .traits import Identity
from .urls import ShardUrl


class Reading(NamedTuple):
    """What the rest of a recipe asks of its origin. A `buffer` of 0 keeps the order."""

    buffer: int
    open_parts: int
    needs: tuple[Need, ...]
    branches: list[tuple[Node, PartStats]]


class Origin(ABC):
    """The start of a recipe."""

    limits: Limits = DEFAULT_LIMITS
    urls: Sequence[ShardUrl] = ()  # of its parts, if it is read in parts
    branches: tuple["Recipe", ...] = ()  # the recipes that it blends
    names: tuple[str, ...] = ()  # of its branches, if they have any
    presplit = False  # it holds this rank's samples only
    owns_order = False  # so it cannot be shuffled

    @property
    def refills(self) -> bool:
        """Whether under `epoch_samples` each branch starts again by itself."""
        return False

    def labelled_branches(self, label: str) -> Iterator[tuple[str, "Recipe"]]:
        """A label is a branch's name or number, after those of the mixes around it."""
        for name, branch in zip(self.names or map(str, itertools.count()), self.branches):
            yield f"{label}/{name}" if label else name, branch

    @abstractmethod
    def node(self, reading: Reading) -> Node: ...

    def with_own_stages(self, stages: list[Operation]) -> list[Operation]:
        """Adds the slow part of reading, which runs in the pool like any stage."""
        return stages

    def identity(self) -> Identity:
        """What a resume compares, beyond the signature of its node."""
        return Identity()

    def size_on_all_ranks(self) -> str | None:
        """Words for a size that must be equal on all ranks. None if theirs may differ."""
        return None

    def cache_identity(self) -> tuple[str, list[Any]]:
        """Its name and its settings, if a cache cannot tell it by the samples that it gives."""
        return "", []


class Recipe(NamedTuple):
    origin: Origin
    stages: tuple[Operation, ...] = ()

    def __repr__(self) -> str:
        return ".".join(map(repr, (self.origin, *self.stages)))

    def then(self, stage: Operation) -> "Recipe":
        stage.check_after(self)
        return Recipe(self.origin, (*self.stages, stage))

    def all_stages(self) -> Iterator[Operation]:
        """Those of a mix's parts too."""
        for branch in self.origin.branches:
            yield from branch.all_stages()
        yield from self.stages

    def all_origins(self) -> Iterator[Origin]:
        """Those that read data: a mix stands for those of its parts."""
        return (origin for _, origin in self.labelled_origins())

    def labelled_origins(self, label: str = "") -> Iterator[tuple[str, Origin]]:
        for inner, branch in self.origin.labelled_branches(label):
            yield from branch.labelled_origins(inner)
        if not self.origin.branches:
            yield label, self.origin

    def has(self, kind: type[Operation]) -> bool:
        return any(isinstance(stage, kind) for stage in self.all_stages())

    @property
    def is_batched(self) -> bool:
        return any(stage.makes_batches for stage in self.all_stages())

    @property
    def shuffles(self) -> bool:
        return any(stage.shuffles for stage in self.all_stages())

    @property
    def targets(self) -> list[str]:
        """The devices that its stages name."""
        return [stage.target for stage in self.all_stages() if stage.target]

    @property
    def limits(self) -> Limits:
        return next(self.all_origins()).limits
