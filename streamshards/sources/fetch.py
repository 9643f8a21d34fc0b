"""Fetches the items of a map-style dataset, in the pool like any stage."""

import dataclasses
import threading
from dataclasses import dataclass
from typing import Any

from ..core.errors import BadData
from ..core.item import Item
from ..core.transform import StageContext, Transform
from .map_style import announce, as_sample


@dataclass(frozen=True, repr=False)
class FetchItem(Transform):
    name = "fetch"
    dataset: Any = dataclasses.field(repr=False)
    _announced: list[tuple[int, int]] = dataclasses.field(default_factory=list, repr=False)
    _lock: threading.Lock = dataclasses.field(default_factory=threading.Lock, repr=False)

    @property
    def runs_user_code(self) -> bool:
        return True

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        index, seed, epoch = value
        with self._lock:
            if self._announced != [(seed, epoch)]:
                announce(self.dataset, seed, epoch)
                self._announced[:] = [(seed, epoch)]
        if (fetched := self.dataset[index]) is None:
            raise BadData("the dataset gave None")
        return as_sample(fetched, item)
