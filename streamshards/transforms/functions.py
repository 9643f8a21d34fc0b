"""The user's own functions as stages."""

import copy
import dataclasses
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..contracts.item import Chunk, Item
from ..contracts.stats import Stats
from ..contracts.transform import StageContext, Transform
from ..core.errors import ConfigError, check_callable, check_int


@dataclass(frozen=True, repr=False)
class _UserStage(Transform):
    fn: Callable[..., Any]

    def __post_init__(self) -> None:
        check_callable("fn", self.fn)

    @property
    def runs_user_code(self) -> bool:
        return True

    @property
    def drops(self) -> bool:
        return True


@dataclass(frozen=True, repr=False)
class Map(_UserStage):
    name = "map"
    rng: bool = False
    may_drop: bool = True

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        if self.rng:
            return self._checked(self.fn(value, np.random.default_rng(context.seed(item))))
        return self._checked(self.fn(value))

    def _checked(self, result: Any) -> Any:
        if result is None and not self.may_drop:
            raise ConfigError("the function returned None, but may_drop=False")
        return result

    def forgotten(self, items: Chunk) -> int:
        return sum(item.value is None and not item.error for item in items)

    @property
    def drops(self) -> bool:
        return self.may_drop

    @property
    def is_random(self) -> bool:
        return self.rng

    def makes(self) -> None:
        return None


@dataclass(frozen=True, repr=False)
class MapChunks(Map):
    chunk: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("chunk", self.chunk)

    @property
    def items_at_once(self) -> int:
        return self.chunk

    def run(self, items: Chunk, context: StageContext) -> None:
        for start in range(0, len(items), self.chunk):
            self._run_together(items[start : start + self.chunk], context)

    def _run_together(self, items: Chunk, context: StageContext) -> None:
        """After a failure each half is tried again, until the samples at fault stand alone."""
        try:
            results = context.call(items, self._call, items, context)
        except Exception as error:
            if len(items) == 1 or isinstance(error, ConfigError):
                for item in items:
                    self.blame(item, error, context)
            else:
                self._run_together(items[: len(items) // 2], context)
                self._run_together(items[len(items) // 2 :], context)
        else:
            for item, result in zip(items, results):
                item.value = result

    def _call(self, items: Chunk, context: StageContext) -> list[Any]:
        # Copies, so that a second try does not see what the first one changed.
        values = [copy.copy(it.value) if isinstance(it.value, dict) else it.value for it in items]
        if self.rng:
            given = self.fn(values, [np.random.default_rng(context.seed(item)) for item in items])
        else:
            given = self.fn(values)
        results = list(_iterable(given))
        if len(results) != len(items):
            raise ConfigError(f"the function was given {len(items)} and returned {len(results)}")
        return list(map(self._checked, results))


@dataclass(frozen=True, repr=False)
class MapToList(Map):
    """The first half of `flat_map`. Dicts inherit the key and the URL that they lack."""

    name = "flat_map"

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        known = ("__key__", "__url__") if isinstance(value, dict) else ()
        inherited = {field: value[field] for field in known if field in value}
        given = super().apply(value, item, context)
        # Copied as each is made, since a generator may yield one dict again with changes.
        return [
            inherited | each if type(each) is dict else each
            for each in (() if given is None else _iterable(given))
        ]

    def forgotten(self, items: Chunk) -> int:
        return sum(item.value == [] for item in items)

    @property
    def drops(self) -> bool:
        return False


def _iterable(given: Any) -> Iterable[Any]:
    if isinstance(given, Mapping | str | bytes) or not isinstance(given, Iterable):
        raise ConfigError(f"the function must return a list of items, not {reprlib.repr(given)}")
    return given


@dataclass(frozen=True, repr=False)
class Filter(_UserStage):
    name = "filter"
    # Not among its settings, since no result depends on it.
    given_name: str | None = dataclasses.field(default=None, repr=False)

    @property
    def label(self) -> str:
        return self.given_name or super().label

    def label_in(self, stats: Stats) -> str:
        """Filters that the user has named alike are counted together."""
        return self.given_name or super().label_in(stats)

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        return value if self.fn(value) else None
