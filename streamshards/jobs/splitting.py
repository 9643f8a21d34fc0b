"""How each kind of input falls into the shards of a job."""

import dataclasses
import itertools
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..contracts.node import StreamContext
from ..contracts.recipe import Origin
from ..contracts.source import Source
from ..core.errors import BadData, ConfigError
from ..core.urls import ShardUrl, local_path, name_parts
from ..io.content_digests import END_BYTES, digest, file_stamp, remote_version
from ..sidecars.record import PARTS
from ..sources.image_folder import ImageFolder
from ..sources.manifest.manifests import Manifest
from ..sources.parts.counting import CountingSource
from ..sources.parts.reading import Parts
from ..sources.parts.seeking import SeekingSource
from ..sources.tar.counts import Counts
from ..sources.tar.shards import Shards
from .task import Task, tasks_of, with_distinct_names

PART_MARK = ", part "
ROWS_A_PART = 2000
IMAGES_A_PART, _MOST_PARTS = 500, 4096


class Split(ABC):
    tasks: list[Task]
    grows = False  # so a shard that has changed is brought up to date, and not refused
    require: Sequence[str] = ()

    @abstractmethod
    def open(self, tasks: Sequence[Task]) -> tuple[SeekingSource, list[int], list[str]]:
        """A source, the numbers of the tasks' parts in it, and the URLs that samples get."""

    @abstractmethod
    def version(self, task: Task) -> str | None: ...

    def url_of(self, task: Task) -> str:
        return task.url


class _Tars(Split):
    def __init__(self, tars: Shards) -> None:
        self._tars, self.tasks = tars, tasks_of(tars.urls)
        self.require = sorted({";".join(sorted(set(need.fields))) for need in tars.require})

    def open(self, tasks: Sequence[Task]) -> tuple[SeekingSource, list[int], list[str]]:
        urls = [ShardUrl(task.url) for task in tasks]
        counts = Counts(None, urls, self._tars.transport)
        tars = dataclasses.replace(self._tars, urls=urls, counts=counts)
        return tars, list(range(len(urls))), list(urls)

    def version(self, task: Task) -> str | None:
        if task.file:  # a small one needs none: it is read again
            stamp = file_stamp(task.file)
            return stamp.text if stamp and stamp.size > 2 * END_BYTES else None
        if self._tars.transport.cache:  # the server cannot speak for a cached copy
            return None
        return remote_version(task.url, self._tars.transport.timeout)


class _OwnParts(Split):
    """Each part of a source is a shard."""

    def __init__(self, source: SeekingSource) -> None:
        self._source, urls = source, list(map(str, source.urls))
        self.tasks = with_distinct_names(map(Task, urls, _names(urls), range(len(urls))))

    def open(self, tasks: Sequence[Task]) -> tuple[SeekingSource, list[int], list[str]]:
        return self._source, [task.part or 0 for task in tasks], list(map(self.url_of, tasks))

    def version(self, task: Task) -> str | None:
        source = self._source.source if isinstance(self._source, CountingSource) else self._source
        try:
            stated = source.fingerprint(self._source.part_at(task.part or 0))
        except OSError:  # reading will meet the same fault
            return None
        stated = file_stamp(local_path(task.url) or "") if stated is None else stated
        return None if stated is None else digest(ascii(stated).encode())


class _Pieces(_OwnParts):
    """Manifests and folders of images, whose parts are (path, number)."""

    grows = True

    def __init__(self, source: "_RowRanges | _ImageBuckets") -> None:
        self._source, pieces = CountingSource(source), source.parts()
        self._paths = [path for path, _ in pieces]
        paths = list(dict.fromkeys(self._paths))
        names = dict(zip(paths, _names(paths)))
        self.tasks = with_distinct_names(
            Task(f"{path}{PART_MARK}{number}", f"{names[path]}{PARTS}/{number:05d}", part)
            for part, (path, number) in enumerate(pieces)
        )

    def url_of(self, task: Task) -> str:
        return self._paths[task.part or 0]


class _RowRanges(Source):
    """The files that the rows name are loaded by the manifest's own stages."""

    def __init__(self, manifest: Manifest) -> None:
        paths = list(dict.fromkeys(map(os.path.abspath, manifest.paths)))
        settings = manifest.key, manifest.files, manifest.root, manifest.allow_outside
        self._manifests = {path: Manifest([path], *settings, manifest.limits) for path in paths}
        self._repeats = {path: _repeated_rows(each) for path, each in self._manifests.items()}

    def parts(self) -> list[tuple[str, int]]:
        return [
            (path, number)
            for path, manifest in self._manifests.items()
            for number in range(-(-len(manifest.snapshot()) // ROWS_A_PART) or 1)
        ]

    def read(self, part: tuple[str, int], start: int) -> Iterator[dict[str, Any] | Exception]:
        path, number = part
        rows = self._manifests[path].snapshot()
        for index in range(len(rows))[number * ROWS_A_PART :][:ROWS_A_PART][start:]:
            item = rows.item(index, _ANY_CONTEXT, 0)
            if index in self._repeats[path]:
                yield BadData(f"line {item.line}: an earlier row has the key {item.key!r}")
            else:
                yield BadData(getattr(item.error, "reason", "")) if item.error else item.value

    def fingerprint(self, part: tuple[str, int]) -> object:
        return self._manifests[part[0]].snapshot().fingerprint()


class _ImageBuckets(Source):
    """An image's part follows from its name alone, so new images move no old one."""

    def __init__(self, folder: ImageFolder, known: list[str]) -> None:
        self._folder, (self._path,) = folder, folder.parts()
        own = f"{_names([self._path])[0]}{PARTS}/"
        needed = max(1, len(folder.keys) // IMAGES_A_PART)
        count = sum(name.startswith(own) for name in known)
        count = count or min(_MOST_PARTS, 1 << (needed - 1).bit_length())
        self._keys: list[list[str]] = [[] for _ in range(count)]
        for key in folder.keys:
            self._keys[zlib.crc32(os.fsencode(key)) % count].append(key)

    def parts(self) -> list[tuple[str, int]]:
        return [(self._path, number) for number in range(len(self._keys))]

    def read(self, part: tuple[str, int], start: int) -> Iterator[dict[str, Any] | Exception]:
        return map(self._folder.sample, self._keys[part[1]][start:])

    def fingerprint(self, part: tuple[str, int]) -> object:
        return self._folder.version_of(self._keys[part[1]])


_ANY_CONTEXT = StreamContext(rank=0, world_size=1, seed=0, epoch=0)


def split_of(origin: Origin, known: Callable[[], list[str]]) -> Split:
    if isinstance(origin, Manifest):
        return _Pieces(_RowRanges(origin))
    if not isinstance(origin, Parts):
        raise ConfigError(
            "a job needs named shards, so its pipeline must start at ss.shards, ss.manifest or "
            f"ss.source, and this one starts at {origin!r}"
        )
    source = origin.source
    if isinstance(source, CountingSource) and isinstance(source.source, ImageFolder):
        return _Pieces(_ImageBuckets(source.source, known()))
    return _Tars(source) if isinstance(source, Shards) else _OwnParts(source)


def _names(urls: list[str]) -> list[str]:
    """The last part of each, or where those are not distinct, all below their common folder."""
    parts = [name_parts(url) for url in urls]
    if len({each[-1] for each in parts}) == len(parts):
        return [each[-1] for each in parts]
    folders = zip(*(each[:-1] for each in parts))
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, folders)))
    return ["/".join(each[shared:]) for each in parts]


def _repeated_rows(manifest: Manifest) -> set[int]:
    """The rows whose key an earlier row has. `join` could not tell them apart."""
    if manifest.key is None:
        return set()
    rows, seen, repeated = manifest.snapshot(), set[str | None](), set[int]()
    for index in range(len(rows)):
        item = rows.item(index, _ANY_CONTEXT, 0)
        if item.key in seen and not item.error:
            repeated.add(index)
        seen.add(None if item.error else item.key)
    return repeated
