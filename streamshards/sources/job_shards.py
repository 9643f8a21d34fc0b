"""The shards of a job, and the names of their outputs."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..core.errors import ConfigError
from ..core.masking import mask
from ..core.urls import ShardUrl, local_path, name_parts

PIECES = ".parts"  # ends the folder of the outputs of one manifest, or of one folder of images
PIECE_MARK = ", part "


class JobShard(NamedTuple):
    """`part` is its number in its source. Only a tar's `url` is more than a label."""

    url: str
    name: str
    part: int
    is_tar: bool = False

    @property
    def path(self) -> str | None:
        return local_path(self.url) if self.is_tar else None

    @property
    def file(self) -> str | None:
        """Its path, if it is a regular file."""
        return self.path if self.path and os.path.isfile(self.path) else None

    @property
    def is_gone(self) -> bool:
        return self.path is not None and not os.path.exists(self.path)

    @property
    def reads_once(self) -> bool:
        """Standard input or a named pipe, which may bring any shard."""
        is_stdin = self.url == "-" and self.is_tar
        return is_stdin or (self.path is not None and not self.file and not self.is_gone)

    def other_names(self) -> list[str]:
        """What it is called when it is found through other folders, the longest first."""
        url, ending = self.url, ""
        if not self.is_tar and PIECE_MARK in url and PIECES in self.name:
            url, ending = url.rpartition(PIECE_MARK)[0], self.name[self.name.rindex(PIECES) :]
        parts = name_parts(url)
        names = ("/".join(parts[start:]) + ending for start in range(len(parts)))
        return [name for name in names if name != self.name]


def without_piece(name: str) -> str:
    """The name of the manifest or folder of which that shard may be a piece."""
    return re.sub(rf"{re.escape(PIECES)}/[0-9]+$", "", name)


def listed_shards(urls: Iterable[ShardUrl]) -> list[JobShard]:
    """Each once, named by its path below the folder in which it was found."""
    names: dict[str, str] = {}
    for url in urls:
        # Absolute, since a Ray actor has another working folder.
        place = os.path.abspath(url) if url.is_path else str(url)
        names[place] = max(names.get(place, ""), url.name, key=len)
    return with_distinct_names(
        JobShard(url, name, part, is_tar=True) for part, (url, name) in enumerate(names.items())
    )


def shortest_names(urls: Sequence[str]) -> list[str]:
    """The last part of each, or where those are not distinct, all below their common folder."""
    parts = [name_parts(url) for url in urls]
    if len({each[-1] for each in parts}) == len(parts):
        return [each[-1] for each in parts]
    folders = zip(*(each[:-1] for each in parts))
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, folders)))
    return ["/".join(each[shared:]) for each in parts]


def with_distinct_names(given: Iterable[JobShard]) -> list[JobShard]:
    shards: dict[str, JobShard] = {}
    for shard in given:
        if (other := shards.setdefault(shard.name, shard)) is not shard:
            raise ConfigError(
                f"{mask(other.url)} and {mask(shard.url)} would both be written to "
                f"{shard.name}.json; name the folder that holds them both, or give them "
                "different output folders"
            )
    return list(shards.values())
