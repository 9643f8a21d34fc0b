"""Loads the files that a manifest's rows name."""

import os
import stat
from collections import UserDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...contracts.item import Item
from ...contracts.transform import StageContext, Transform
from ...core.errors import BadData
from ...core.limits import Limits
from ...core.members import has_turns


class _Row(UserDict[str, Any]):
    """Loads a column when it is first looked at. One with no path can be looked at, by a filter."""

    def __init__(self, row: dict[str, Any], unloaded: set[str], load: Callable[[str], Any]) -> None:
        self.data, self._unloaded, self._load = row, unloaded, load

    def __getitem__(self, column: str) -> Any:
        if column in self._unloaded and self.data.get(column) in (None, ""):
            return self.data.get(column)
        return self.loaded(column)

    def loaded(self, column: str) -> Any:
        if column in self._unloaded:
            self.data[column] = self._load(column)
            self._unloaded.remove(column)
        return self.data[column]


@dataclass(frozen=True, repr=False)
class DeferFiles(Transform):
    """Stands before the first filters, so that the files of rejected rows are never opened."""

    name = "rows"
    files: tuple[str, ...]
    root: str | None
    allow_outside: bool
    limits: Limits

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        return _Row(value, set(self.files), lambda column: self._column(value, column, item))

    def files_read(self, item: Item) -> list[str]:
        paths = (path for column in self.files for path in _listed(item.value.get(column)))
        return [self._locate(path, item) for path in paths if isinstance(path, str)]

    def settings(self) -> str:
        return f"files{self.files} {self.root} {self.allow_outside}"

    def _column(self, row: dict[str, Any], column: str, item: Item) -> Any:
        paths = _listed(row.get(column))
        if not all(isinstance(path, str) and path for path in paths):
            columns = [name for name in row if not name.startswith("__")][:20]
            others = "" if column in row else f"; its columns are {columns}"
            raise BadData(f"the row has no path or list of paths in {column!r}{others}")
        contents = [self._read(path, item) for path in paths]
        return contents if isinstance(row[column], list) else contents[0]

    def _root(self, item: Item) -> str:
        return self.root or os.path.dirname(item.url) or "."

    def _locate(self, path: str, item: Item) -> str:
        target = os.path.join(self._root(item), path)
        if "\\" in path and not os.path.lexists(target):  # a manifest made on Windows
            return os.path.join(self._root(item), path.replace("\\", "/"))
        return target

    def _read(self, path: str, item: Item) -> bytes:
        root, target = map(os.path.realpath, (self._root(item), self._locate(path, item)))
        if not self.allow_outside and os.path.commonpath([root, target]) != root:
            raise BadData(f"{path!r} leads out of {root}; set root=, or pass allow_outside=True")
        details = os.stat(target)
        if not stat.S_ISREG(details.st_mode):
            raise BadData(f"{path!r} is not a regular file")
        if details.st_size > (limits := self.limits).member_bytes:
            raise BadData(limits.refusal("member_bytes", f"{path!r} has {details.st_size:,} bytes"))
        with open(target, "rb") as file:
            return file.read()


@dataclass(frozen=True, repr=False)
class LoadFiles(Transform):
    """With `takes_none`, a row may have no path, as one with a conversation always may."""

    name = "files"
    columns: tuple[str, ...]
    takes_none: bool = False

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        takes_none = self.takes_none or has_turns(value.data)
        wanted = (x for x in self.columns if not takes_none or value.data.get(x))
        loaded = {column: value.loaded(column) for column in wanted}
        return value.data | loaded


def _listed(paths: Any) -> list[Any]:
    return paths if isinstance(paths, list) else [paths]
