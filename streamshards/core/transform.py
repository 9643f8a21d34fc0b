"""What a stage is: frozen settings, and for most a function from chunk to chunk."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import torch

from .errors import BadData, ConfigError, DataError, bad_sample, describe
from .global_generators import seed_globals
from .item import Chunk, Item
from .members import Need
from .operation import Operation
from .seeds import stable_hash
from .urls import stem

_stem = lru_cache(256)(stem)


class StageContext(NamedTuple):
    """Where in a running pipeline a stage stands."""

    number: int
    batched: bool
    devices: Mapping[str, torch.device]
    seed_globals: bool
    wants_rows: bool = False  # nothing but the default collate will look at its tensors

    def seed(self, item: Item) -> int:
        # The stem and not the URL, so that a mirror or a pipe of the same shard gives the same.
        return stable_hash(item.salt, _stem(item.url), item.key, self.number)


@dataclass(frozen=True, repr=False)
class Transform(Operation):
    """Works on each item alone, so that chunks can run in any thread or process."""

    # It may be given rows (see `blocks`) in the fields that it does not read, and may make some.
    handles_rows: ClassVar[bool] = False

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        """The new value, or None to drop it. A dict may be changed in place."""
        raise NotImplementedError

    def run(self, items: Chunk, context: StageContext) -> None:
        """`items` all have values."""
        self.run_each(items, context)

    def run_each(self, items: Chunk, context: StageContext) -> None:
        seeding = context.seed_globals and self.runs_user_code
        for item in items:
            if seeding:
                seed_globals(context.seed(item))
            try:
                item.value = self.apply(item.value, item, context)
            except Exception as error:
                self.blame(item, error, context)

    def blame(self, item: Item, error: Exception, context: StageContext) -> None:
        reason = f"line {item.line}: {describe(error)}" if item.line else describe(error)
        if context.batched or isinstance(error, ConfigError | MemoryError | torch.OutOfMemoryError):
            remedy = "No single sample is at fault, so on_error does not skip this."
            if context.batched:
                remedy = f"The key is the first of the batch. {remedy}"
            failure = DataError(item.url, item.key, self.name, reason, remedy)
        else:
            failure = bad_sample(item.url, item.key, self.name, reason)
        item.fail(failure, None if isinstance(error, BadData) else error)

    @property
    def drops(self) -> bool:
        return False

    @property
    def is_random(self) -> bool:
        return False

    @property
    def runs_user_code(self) -> bool:
        return False

    @property
    def target(self) -> str | None:
        """The device on which it leaves its results."""
        return None

    def needs(self) -> tuple[Need, ...]:
        """The members that it looks for."""
        return ()

    def makes(self) -> tuple[str, ...] | None:
        """The fields that it adds. None if they are not known."""
        return ()

    def files_read(self, item: Item) -> list[str]:
        """The files on which its result depends, beside the sample itself."""
        return []

    def settings(self) -> str:
        """Differs if the results may differ, but for the bodies of users' functions."""
        return repr(self)
