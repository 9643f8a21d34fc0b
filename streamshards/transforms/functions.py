"""The user's own functions as stages."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.errors import ConfigError, check_callable
from ..core.item import Item
from ..core.transform import StageContext, Transform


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
            result = self.fn(value, np.random.default_rng(context.seed(item)))
        else:
            result = self.fn(value)
        if result is None and not self.may_drop:
            raise ConfigError("the function returned None, but may_drop=False")
        return result

    @property
    def drops(self) -> bool:
        return self.may_drop

    @property
    def is_random(self) -> bool:
        return self.rng

    def makes(self) -> None:
        return None


@dataclass(frozen=True, repr=False)
class Filter(_UserStage):
    name = "filter"

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        return value if self.fn(value) else None
