"""Where a job's folder keeps its records, and what a shard's side file is called."""

import functools
import itertools
import os
from collections.abc import Sequence

from ..core.urls import local_path, name_parts
from ..io.content_digests import digest
from ..io.output.file_names import path_fault, shard_path
from ..io.output.locations import Location

RECORDS = ".streamshards"
ROWS = f"{RECORDS}/rows/"  # what an export merges into one file
DUPLICATES = f"{RECORDS}/duplicates.json"  # the last file of a dedup job
SCRATCH = f"{RECORDS}/scratch"  # which is emptied when the job is whole


def record_path(folder: Location, name: str, kind: str, group: str = "shards") -> Location:
    if path_fault(f"{name}.{kind}"):
        return folder / RECORDS / "odd" / f"{digest(ascii(name).encode())}.{kind}"
    return folder / RECORDS / group / f"{name}.{kind}"


class SideNames:
    """The names by which each of these shards is told from the others."""

    def __init__(self, urls: Sequence[str]) -> None:
        self.urls = urls

    def of(self, url: str) -> list[str]:
        """Ends of its path without the extension, the longest first."""
        parts = _parts(url)
        spare = len(parts) - 1 if self._shared_folders is None else self._shared_folders
        stems = ["/".join(parts[start:]) for start in range(spare + 1)]
        return list(dict.fromkeys(name for stem in stems for name in (stem, shard_path(stem))))

    @functools.cached_property
    def _shared_folders(self) -> int | None:
        """How many leading folders a name may leave out. All, if the stems differ."""
        parts = [_parts(url) for url in dict.fromkeys(self.urls)]
        if len({each[-1] for each in parts}) == len(parts):
            return None
        columns = zip(*(each[:-1] for each in parts))
        return len(list(itertools.takewhile(lambda names: len(set(names)) == 1, columns)))


def _parts(url: str) -> list[str]:
    path = local_path(url)
    return name_parts(url if path is None else os.path.abspath(path))
