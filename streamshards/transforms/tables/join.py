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

from ...core.errors import BadData, ConfigError
from ...core.item import Item
from ...core.limits import Limits
from ...core.recipe import Recipe
from ...core.transform import StageContext, Transform
from ...core.urls import local_path, name_parts
from ...io.fingerprint import Stamp, file_stamp
from ...io.text import parse_json
from .open_files import OpenFiles
from .provenance import Provenance


class SideFiles:
    """Finds, checks and parses the files."""

    def __init__(self, folder: Path, urls: Sequence[str], limits: Limits) -> None:
        self._folder, self._urls, self._limits = folder, urls, limits
        self._provenance = Provenance(folder, limits)
        self._parsed = OpenFiles()
        self._paths: dict[str, Path] = {}
        self._checked: dict[str, tuple[object, str | None]] = {}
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

    def records(self, url: str, salt: int = 0) -> dict[str, Any]:
        with self._lock:
            try:
                return self._records(url, salt)
            except BadData as error:
                # A run that skips logs only its first few samples, which name one file.
                self._provenance.warn(str(error))
                raise

    def _records(self, url: str, salt: int) -> dict[str, Any]:
        path = self.path(url)
        stamp = file_stamp(str(path))
        if stamp is None:
            raise BadData(f"there is no {path} for this shard")
        self._check_shard(path, url, stamp)
        records = self._parsed.get((path, stamp), stamp.size, lambda: self._parse(path), salt)
        if not isinstance(records, dict):
            why = records if isinstance(records, BadData) else "it is not a JSON object"
            raise BadData(f"{path} cannot be joined: {why}")
        return records

    def _check_shard(self, path: Path, url: str, stamp: Stamp) -> None:
        shard = local_path(url)
        stamps = stamp, shard and file_stamp(shard)
        if url not in self._checked or self._checked[url][0] != stamps:
            self._checked[url] = stamps, self._provenance.mismatch(path, url)
        if mismatch := self._checked[url][1]:
            raise BadData(mismatch)

    def _parse(self, path: Path) -> Any:
        try:
            records = parse_json(data := path.read_bytes(), self._limits)
        except BadData as error:
            return error.with_traceback(None)
        except PermissionError as error:
            return BadData(error.strerror)
        self._provenance.check_bytes(path, data)
        return records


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
        record = self.files.records(item.url, item.salt).get(item.key or "")
        if not isinstance(record, dict):
            raise BadData(f"{self.files.path(item.url)} has no object for this key")
        for field, content in record.items():
            if not field.startswith("__"):
                value[field] = content if isinstance(content, str) else copy.deepcopy(content)
        return value


def join_of(recipe: Recipe, folder: str | os.PathLike[str]) -> Join:
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise ConfigError(f"join() takes a folder of JSON files, and {path} is none")
    urls = [url for origin in recipe.all_origins() for url in origin.urls]
    return Join(str(path), SideFiles(path, urls, recipe.limits))


def _parts(url: str) -> list[str]:
    path = local_path(url)
    return name_parts(url if path is None else os.path.abspath(path))
