"""The contract of a transform: frozen settings, and a function of one item."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from ..core.errors import (
    BadData,
    ConfigError,
    DataError,
    bad_sample,
    describe,
    is_local_fault,
    local_fault,
)
from ..core.global_generators import seed_globals
from ..core.seeds import stable_hash
from ..core.stage_draws import Calls, StageDraws
from ..core.urls import stem
from .item import Chunk, Item
from .recipe import Recipe, Stage

_stem = functools.lru_cache(256)(stem)


class StageContext(NamedTuple):
    """Where in a running pipeline a stage stands."""

    number: int
    batched: bool
    devices: Mapping[str, torch.device]
    seed_globals: bool
    wants_rows: bool = False  # nothing but the default collate will look at its tensors
    draws: StageDraws | None = None  # in threads, where the global generators cannot be seeded

    def seed(self, item: Item) -> int:
        # The stem and not the URL, so that a mirror or a pipe of the same shard gives the same.
        return stable_hash(item.salt, _stem(item.url), item.key, self.number)

    def call(self, items: Chunk, function: Callable[..., Any], *args: Any) -> Any:
        """Calls a user's code for these items, so that what it draws belongs to the first."""
        if self.seed_globals:
            seed_globals(self.seed(items[0]))
        elif self.draws:
            seed = functools.partial(self.seed, items[0]) if len(items) == 1 else None
            return self.draws.call(seed, function, *args)
        return function(*args)


@dataclass(frozen=True, repr=False)
class Transform(Stage):
    """Works on each item alone, so that chunks can run in any thread or process."""

    per_sample = True
    # It may be given rows (see `blocks`) in the fields that it does not read, and may make some.
    handles_rows: ClassVar[bool] = False

    def joined_to(self, before: list[Stage], recipe: Recipe) -> list[Stage]:
        makes = [
            each
            for each in self.makes() or ()
            if not any(each in need.fields for need in self.needs())
        ]
        again = any(stage.name == self.name and stage.makes() == self.makes() for stage in before)
        return [*before, *([_OverwriteCheck(self.name, makes[0])] if makes and again else []), self]

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        """The new value, or None to drop it. A dict may be changed in place."""
        raise NotImplementedError

    def run(self, items: Chunk, context: StageContext) -> None:
        """`items` all have values."""
        self.run_each(items, context)

    def run_each(self, items: Chunk, context: StageContext) -> None:
        is_users, apply = self.runs_user_code, self.apply
        calls = Calls(context.draws) if context.draws and not context.seed_globals else None
        with calls if is_users and calls else contextlib.nullcontext():
            for item in items:
                try:
                    if not is_users:
                        item.value = apply(item.value, item, context)
                    elif calls:
                        seed = functools.partial(context.seed, item)
                        item.value = calls.call(seed, apply, item.value, item, context)
                    else:
                        item.value = context.call([item], apply, item.value, item, context)
                except Exception as error:
                    self.blame(item, error, context)

    def blame(self, item: Item, error: Exception, context: StageContext) -> None:
        reason = f"line {item.line}: {describe(error)}" if item.line else describe(error)
        several = context.batched or (item.count > 1 and isinstance(item.value, list))
        if is_local_fault(error) or isinstance(error, torch.OutOfMemoryError):
            failure = local_fault(item.url, item.key, self.name, reason)
        elif several or isinstance(error, ConfigError):
            remedy = "No single sample is at fault, so on_error does not skip this."
            if several:
                remedy = f"The key is the first of the batch. {remedy}"
            failure = DataError(item.url, item.key, self.name, reason, remedy)
        else:
            failure = bad_sample(item.url, item.key, self.name, reason)
        item.fail(failure, None if isinstance(error, BadData) else error)

    def would_drop(self, item: Item) -> bool:
        """Whether it leaves out this bad sample in any case, so that its fault does not matter."""
        return False

    @property
    def drops(self) -> bool:
        return False

    def forgotten(self, items: Chunk) -> int:
        """How many of the items that it has run on may have been lost to a forgotten `return`."""
        return 0

    @property
    def is_random(self) -> bool:
        return False

    @property
    def runs_user_code(self) -> bool:
        return False

    @property
    def is_bulky(self) -> bool:
        """Whether one result may take hundreds of megabytes, so that few are made ahead."""
        return False

    @property
    def items_at_once(self) -> int:
        """How many items are worth gathering for one call of `run`."""
        return 1

    def files_read(self, item: Item) -> list[str]:
        """The files on which its result depends, beside the sample itself."""
        return []


@dataclass(frozen=True, repr=False)
class _OverwriteCheck(Transform):
    """Stands before the second of two stages that make the same field."""

    name = "check"
    handles_rows = True
    stage: str
    field: str

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        if isinstance(value, dict) and self.field in value:
            warnings.warn(
                f"a second {self.stage}() overwrites {self.field!r}; to keep both results, give "
                f"one out=, or put rename(first={self.field!r}) between the two",
                stacklevel=1,
            )
        return value

    def settings(self) -> str:
        return ""
