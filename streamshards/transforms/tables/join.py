"""The `join` stage: fields from one file a shard, by key."""

import contextlib
import copy
import dataclasses
import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...contracts.item import Item
from ...contracts.recipe import Recipe, Stage, before_decoding
from ...contracts.transform import StageContext, Transform
from ...core.errors import BadData, ConfigError, check_choice
from ...io.output.locations import LocalLocation, StoreError, location_of
from ...sidecars.rows import EVERYTHING, Selection
from .side_files import NoSideFile, SideFiles

_MUTABLE = (list, dict, np.ndarray)


@dataclass(frozen=True, repr=False)
class Join(Transform):
    name = "join"
    needs_samples = reads_tables = True
    files: SideFiles = dataclasses.field(repr=False)
    folder: str = ""
    on: str | None = None
    columns: tuple[str, ...] | None = None
    arrays: bool = False
    prefix: str = ""
    missing: str = "error"
    _matched: set[str] = dataclasses.field(default_factory=set, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_choice("missing", self.missing, "error", "drop", "none")
        if not isinstance(self.prefix, str) or self.prefix.startswith("__"):
            raise ConfigError(f"prefix must be a text that does not begin with __: {self.prefix!r}")

    @property
    def drops(self) -> bool:
        return self.missing == "drop"

    def makes(self) -> None:
        return None

    def description(self) -> str:
        """Without the folder, which may move. A job compares its files shard by shard."""
        columns = self.columns and tuple(sorted(self.columns))
        return repr(dataclasses.replace(self, folder="", columns=columns))

    def joined_to(self, before: list[Stage], recipe: Recipe) -> list[Stage]:
        return before_decoding(before, self, "__key__") if self.drops else [*before, self]

    def files_read(self, item: Item) -> list[str]:
        return list(map(str, self.files.paths(item.url)))

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        records = self._records(item)
        if isinstance(record := _record_of(item, records), dict):
            self._matched.add(item.url)
            self.files.warn_if_newer(item.url, item.key or "")
        elif record is not None:
            raise BadData(
                f"{self.files.name(item.url)} has no object for this key, but {record!r:.40}; "
                'write rows as {"KEY": {"caption": ...}}'
            )
        elif self.missing == "error":
            raise BadData(
                f"{self.files.name(item.url)} has no object for this key; "
                'missing="drop" leaves such samples out'
            )
        else:
            self._doubt_keys(item, records)
            if self.drops:
                return None
            usual = self.columns or next((x for x in records.values() if isinstance(x, dict)), ())
            return {self.prefix + name: None for name in usual if name[:2] != "__"} | value
        for name, content in record.items():
            if not name.startswith("__"):
                if (field := self.prefix + name) in value:
                    self.files.warn(f"join({self.folder!r}) overwrites {field!r}; see prefix=")
                value[field] = copy.deepcopy(content) if type(content) in _MUTABLE else content
        return value

    def would_drop(self, item: Item) -> bool:
        with contextlib.suppress(BadData, ConfigError):
            return self.drops and _record_of(item, self._records(item)) is None
        return False

    def _records(self, item: Item) -> dict[Any, Any]:
        try:
            return self.files.records(item.url, item.salt)
        except StoreError as error:  # no fault of the sample, so it must not be skipped
            raise ConfigError(str(error)) from None
        except NoSideFile as error:
            self.files.warn(str(error))
            if self.missing == "error":
                raise
            return {}

    def _doubt_keys(self, item: Item, records: dict[Any, Any]) -> None:
        """Keys of another form would drop a whole shard, and nothing would say why."""
        first, key = next(iter(records), None), item.key or ""
        is_alike = key.isdecimal() if isinstance(first, int) else len(first or key) == len(key)
        if not is_alike and item.url not in self._matched and _has_one_length(records):
            self._matched.add(item.url)
            self.files.warn(
                f"{self.files.name(item.url)} has keys such as {first!r}, and its shard such as "
                f"{key!r}; on= names the column of the keys"
            )


def _record_of(item: Item, records: dict[Any, Any]) -> Any:
    record = records.get(key := item.key or "")
    return records.get(int(key)) if record is None and key.isdecimal() else record


def _has_one_length(keys: Iterable[Any]) -> bool:
    return len({isinstance(key, int) or len(key) for key in itertools.islice(keys, 50)}) == 1


def join_of(
    recipe: Recipe,
    folder: str | os.PathLike[str],
    selection: Selection = EVERYTHING,
    prefix: str = "",
    missing: str = "error",
) -> Join:
    location = location_of(folder)
    if not location.is_dir():
        raise ConfigError(f"join() takes a folder of JSON or Parquet files, and {location} is none")
    is_local = isinstance(location, LocalLocation)
    shown = str(Path(folder).expanduser() if is_local else location)
    return Join(
        SideFiles(location, recipe.urls, recipe.limits, selection),
        shown,
        *selection,
        prefix,
        missing,
    )
