"""The `join` stage: fields from one JSON file a shard, by key."""

import copy
import dataclasses
import functools
import itertools
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from ...core.errors import BadData
from ...core.item import Item
from ...core.limits import Limits
from ...core.transform import StageContext, Transform
from ...core.urls import local_path, name_parts
from ...io.text import parse_json

_KEPT_BYTES = 64 << 20
_KEPT_AT_LEAST = 32  # a shuffle draws on this many shards at once


class SideFiles:
    """Finds and parses the files, and keeps the latest."""

    def __init__(self, folder: Path, urls: Sequence[str], limits: Limits) -> None:
        self._folder, self._urls, self._limits = folder, urls, limits
        self._parsed: LRUCache[tuple[Path, int], tuple[Any, int]] = LRUCache(
            _KEPT_BYTES, lambda parsed: min(parsed[1], _KEPT_BYTES // _KEPT_AT_LEAST)
        )
        self._paths: dict[str, Path] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return SideFiles, (self._folder, self._urls, self._limits)

    @functools.cached_property
    def _shared_folders(self) -> int | None:
        """How many leading folders a file's name may leave out. All, if the stems differ."""
        parts = [_parts(url) for url in dict.fromkeys(self._urls)]
        if len({each[-1] for each in parts}) == len(parts):
            return None
        columns = zip(*(each[:-1] for each in parts))
        return len(list(itertools.takewhile(lambda names: len(set(names)) == 1, columns)))

    def path(self, url: str) -> Path:
        """The longest end of the shard's path that the folder mirrors."""
        if url not in self._paths:
            parts = _parts(url)
            spare = len(parts) - 1 if self._shared_folders is None else self._shared_folders
            names = [self._folder / f"{'/'.join(parts[start:])}.json" for start in range(spare + 1)]
            found = next(filter(os.path.isfile, names), None)
            if found is None:
                return names[-1]
            self._paths[url] = found
        return self._paths[url]

    def records(self, url: str) -> dict[str, Any]:
        path = self.path(url)
        try:
            details = path.stat()
        except FileNotFoundError:
            raise BadData(f"there is no {path} for this shard") from None
        version = path, details.st_mtime_ns
        with self._lock:
            if version not in self._parsed:
                self._parsed[version] = self._parse(path), details.st_size
            records = self._parsed[version][0]
        if not isinstance(records, dict):
            why = records if isinstance(records, BadData) else "it is not a JSON object"
            raise BadData(f"{path} cannot be joined: {why}")
        return records

    def _parse(self, path: Path) -> Any:
        try:
            return parse_json(path.read_bytes(), self._limits)
        except BadData as error:
            return error


@dataclass(frozen=True, repr=False)
class Join(Transform):
    name = "join"
    needs_samples = True
    folder: str
    files: SideFiles = dataclasses.field(repr=False)

    def makes(self) -> None:
        return None

    def files_read(self, item: Item) -> list[str]:
        return [str(self.files.path(item.url))]

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        record = self.files.records(item.url).get(item.key or "")
        if not isinstance(record, dict):
            raise BadData(f"{self.files.path(item.url)} has no object for this key")
        for field, content in record.items():
            if not field.startswith("__"):
                value[field] = content if isinstance(content, str) else copy.deepcopy(content)
        return value


def _parts(url: str) -> list[str]:
    path = local_path(url)
    return name_parts(url if path is None else os.path.abspath(path))
