"""The shards of a job, and the names of their outputs."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from ..core.errors import ConfigError
from ..core.masking import mask, without_credentials
from ..core.url_identity import url_identity
from ..core.urls import ShardUrl, local_path, name_parts
from ..io.content_digests import digest, ends_digest


class Task(NamedTuple):
    """A shard, and the name of its output.

    `part` is its number in a source other than tars. Such a shard is known by the version that its
    source states and by its samples, and its `url` is only a label.
    """

    url: str
    name: str
    part: int | None = None

    @property
    def path(self) -> str | None:
        return local_path(self.url) if self.part is None else None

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
        is_stdin = self.url == "-" and self.part is None
        return is_stdin or (self.path is not None and not self.file and not self.is_gone)

    def source(self) -> str | None:
        """A quick digest: of a file's ends, so that it may move, or of a stream's URL."""
        if self.path is not None:
            return ends_digest(self.path)
        return digest(os.fsencode(url_identity(self.url) if self.part is None else self.name))

    def old_source(self) -> str | None:
        """As records without `reading` have it."""
        if os.path.isabs(self.url) or self.part is not None:
            return self.source()
        return digest(os.fsencode(without_credentials(self.url)))

    def other_names(self) -> list[str]:
        """What it is called when it is found through other folders, the longest first."""
        parts = name_parts(self.url) if self.part is None else []
        names = ("/".join(parts[start:]) for start in range(len(parts)))
        return [name for name in names if name != self.name]


def tasks_of(urls: Iterable[ShardUrl]) -> list[Task]:
    names: dict[str, str] = {}
    for url in urls:
        # Absolute, since a Ray actor has another working folder.
        place = os.path.abspath(url) if url.is_path else str(url)
        names[place] = max(names.get(place, ""), url.name, key=len)
    return with_distinct_names(map(Task, names, names.values()))


def with_distinct_names(given: Iterable[Task]) -> list[Task]:
    tasks: dict[str, Task] = {}
    for task in given:
        if (other := tasks.setdefault(task.name, task)) is not task:
            raise ConfigError(
                f"{mask(other.url)} and {mask(task.url)} would both be written to "
                f"{task.name}.json; name the folder that holds them both, or give them "
                "different output folders"
            )
    return list(tasks.values())
