"""What a pipeline is before it runs: an origin, and the stages chained to it."""

import dataclasses
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ..core.digests import Identity
from ..core.errors import ConfigError
from ..core.limits import DEFAULT_LIMITS, Limits
from ..core.members import Need
from ..core.urls import ShardUrl
from .node import Node
from .operator import Operator
from .stats import PartStats, Stats


@dataclass(frozen=True, repr=False)
class Stage:
    """Frozen settings. A `Transform` is fused with its neighbours, and any other has a node."""

    name: ClassVar[str]
    # What it gives for a sample does not depend on the other samples or on their order.
    per_sample: ClassVar[bool] = False
    splits_samples: ClassVar[bool] = False  # so no cache can stand in for it
    needs_samples: ClassVar[bool] = False  # so it cannot follow batching
    holds_items: ClassVar[bool] = False  # so `epoch_samples` counts what enters it
    regroups: ClassVar[bool] = False  # so a rescale deals its held items anew
    shuffles: ClassVar[bool] = False  # so the pipeline is taken to be for training
    makes_batches: ClassVar[bool] = False
    sets_length: ClassVar[bool] = False  # so it must come before epochs are cut
    reads_tables: ClassVar[bool] = False  # so a job records it even beside the user's own settings

    def check_after(self, recipe: "Recipe") -> None:
        """Raises if it cannot follow the recipe."""
        if self.needs_samples and recipe.is_batched:
            raise ConfigError(f"{self.name}() works on samples, so it cannot follow batch()")

    def joined_to(self, before: list["Stage"], recipe: "Recipe") -> list["Stage"]:
        """What has to run for the stages `before` it, and for this one."""
        return [*before, self]

    def node(self, upstream: Node, stats: Stats) -> Node:
        raise NotImplementedError(f"{type(self).__name__} has no node, so it cannot run")

    def needs(self) -> tuple[Need, ...]:
        """The members that it looks for."""
        return ()

    def makes(self) -> tuple[str, ...] | None:
        """The fields that it adds. None if they are not known."""
        return ()

    @property
    def decodes(self) -> bool:
        """Whether it is slow, and touches only the picture or the video."""
        return False

    @property
    def target(self) -> str | None:
        """The device on which it leaves its results."""
        return None

    @property
    def takes_rows(self) -> bool:
        """Whether only the default collate will look at the tensors that it is given."""
        return False

    @property
    def label(self) -> str:
        """What the samples that it drops are counted under."""
        functions = (getattr(each, "__name__", type(each).__name__) for each in self.user_code())
        return f"{self.name}({function})" if (function := next(functions, None)) else self.name

    def label_in(self, stats: Stats) -> str:
        """With a number, if an earlier stage of the pipeline has the same."""
        return stats.distinct(self.label)

    def settings(self) -> str:
        """Differs if the results may differ, but for the bodies of users' functions."""
        return repr(self)

    def description(self) -> str:
        """What a job records of it. Empty if it only groups or moves what it is given."""
        return "" if self.name in ("batch", "to") else self.settings()

    def user_code(self) -> list[Any]:
        """The functions and operators among its arguments."""
        values = (getattr(self, field.name) for field in dataclasses.fields(self) if field.repr)
        return [value for value in values if callable(value) or isinstance(value, Operator)]

    def __repr__(self) -> str:
        shown = [
            f"{field.name}={_show(value)}"
            for field in dataclasses.fields(self)
            if field.repr and (value := getattr(self, field.name)) != field.default
        ]
        return f"{self.name}({', '.join(shown)})"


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

    def with_own_stages(self, stages: list[Stage], later: Sequence[Stage] = ()) -> list[Stage]:
        """Adds the slow part of reading, which runs in the pool. `later` stages follow a mix."""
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
    stages: tuple[Stage, ...] = ()

    def __repr__(self) -> str:
        return ".".join(map(repr, (self.origin, *self.stages)))

    def then(self, stage: Stage) -> "Recipe":
        stage.check_after(self)
        return Recipe(self.origin, (*self.stages, stage))

    def all_stages(self) -> Iterator[Stage]:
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

    @property
    def urls(self) -> list[ShardUrl]:
        return [url for origin in self.all_origins() for url in origin.urls]

    def has(self, kind: type[Stage]) -> bool:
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


def before_decoding(stages: list[Stage], stage: Stage, field: str) -> list[Stage]:
    """Adds a stage that drops samples by `field`, ahead of the decoding that would be in vain."""
    at = len(stages)
    while at and stages[at - 1].decodes and field not in (stages[at - 1].makes() or ()):
        at -= 1
    return [*stages[:at], stage, *stages[at:]]


def _show(value: Any) -> str:
    if callable(value):
        # An address would make the text differ from run to run.
        text = getattr(value, "__qualname__", None) or " ".join(repr(value).split())
        return re.sub(" at 0x[0-9a-f]+", "", text)
    return repr(value)
