"""A map-style dataset as a source."""

import dataclasses
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..contracts.item import Item
from ..contracts.node import Node, StreamContext
from ..contracts.recipe import Origin, Reading, Stage
from ..contracts.transform import StageContext, Transform
from ..core.digests import Identity, digest_of, sample_marks, settings_of, spread_over
from ..core.errors import BadData
from .indexed import IndexedNode
from .python_objects import announce, as_sample
from .sampler import SampledNode


class Request(NamedTuple):
    """Which item of a map-style dataset to fetch. It carries the epoch into child processes."""

    place: Any
    seed: int
    epoch: int
    owner: tuple[int, int] | None  # the rank and world size, if each rank has its own dataset


class MapStyle(Origin):
    def __init__(self, dataset: Any, sampler: Any, presplit: bool) -> None:
        self.dataset, self.sampler, self.presplit = dataset, sampler, presplit
        self.owns_order = sampler is not None
        self.name = f"<{type(dataset).__name__}>"

    def __repr__(self) -> str:
        sampler = "" if self.sampler is None else f", sampler=<{type(self.sampler).__name__}>"
        return f"samples({self.name}{sampler})"

    def node(self, reading: Reading) -> Node:
        if self.sampler is not None:
            return SampledNode(self, self.sampler)
        return IndexedNode(self, bool(reading.buffer), self.presplit)

    def with_own_stages(self, stages: list[Stage], later: Sequence[Stage] = ()) -> list[Stage]:
        return [FetchItem(self.dataset), *stages]

    def cache_identity(self) -> tuple[str, list[Any]]:
        methods = "__getitem__", "set_epoch", "set_seed"
        return self.fingerprint(), settings_of(self.dataset, *methods)

    def identity(self) -> Identity:
        """Of the samples if they are at hand, else of the lists that may be the dataset's index."""
        if type(self.dataset) in (list, tuple, range):
            return Identity(*map(digest_of, zip(*map(sample_marks, spread_over(self.dataset)))))
        size = len(self) if hasattr(self.dataset, "__len__") else None
        members = getattr(self.dataset, "__dict__", {}).values()
        lists = [each for each in members if type(each) in (list, tuple) and len(each) == size]
        return Identity(
            likely=digest_of(sample_marks(x) for each in lists for x in spread_over(each))
        )

    def __len__(self) -> int:
        return len(self.dataset)

    def item(self, index: Any, context: StreamContext, epoch: int) -> Item:
        key = str(index.tolist() if hasattr(index, "tolist") else index)
        owner = (
            (context.rank, context.world_size) if self.presplit and context.world_size > 1 else None
        )
        return Item(Request(index, context.seed, epoch, owner), self.name, key, 0, None)

    def fingerprint(self) -> str:
        return f"{self.name} of {len(self) if hasattr(self.dataset, '__len__') else 'unknown'}"


@dataclass(frozen=True, repr=False)
class FetchItem(Transform):
    """Runs in the pool like any stage."""

    name = "fetch"
    dataset: Any = dataclasses.field(repr=False)
    _announced: list[tuple[int, int]] = dataclasses.field(default_factory=list, repr=False)
    _lock: threading.Lock = dataclasses.field(default_factory=threading.Lock, repr=False)

    @property
    def runs_user_code(self) -> bool:
        return True

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        index, seed, epoch, _ = value
        with self._lock:
            if self._announced != [(seed, epoch)]:
                announce(self.dataset, seed, epoch)
                self._announced[:] = [(seed, epoch)]
        if (fetched := self.dataset[index]) is None:
            raise BadData("the dataset gave None")
        return as_sample(fetched, item)
