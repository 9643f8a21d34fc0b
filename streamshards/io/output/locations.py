"""Files of an output folder, on a disk or in any store of fsspec."""

import contextlib
import io
import itertools
import os
import posixpath
import re
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import fsspec

from ...core.errors import ConfigError, StreamShardsError, describe
from ...core.masking import mask
from ...core.urls import scheme_of
from ..content_digests import file_stamp
from ..remote import stores
from ..remote.connection import version_in
from .atomic import atomic_file, local_output, looks_like_url, remove_temporaries, temporary_for

_PIECE = 32 << 20  # of an upload. S3 takes 10,000 for one object
_WAITS_AFTER_CONFLICTS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)


class StoreError(StreamShardsError):
    """A store that cannot be reached, or that refuses. It says nothing about the file."""


class FileState(NamedTuple):
    size: int
    version: str


class Location(ABC):
    """A file or a folder. Its text is for display, with credentials masked."""

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @property
    @abstractmethod
    def parent(self) -> Self:
        """That of the root is the root."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def state(self) -> FileState | None:
        """None unless it is a file."""

    @abstractmethod
    def is_dir(self) -> bool: ...

    @abstractmethod
    def read(self) -> bytes:
        """Raises FileNotFoundError if there is no such file."""

    @abstractmethod
    def reader(self) -> contextlib.AbstractContextManager[Any]:
        """For a file that may be large."""

    @abstractmethod
    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """Each is the path of a file below this folder, a start and a stop."""

    @abstractmethod
    def create_with(self, name: str, data: bytes) -> None:
        """Makes this folder with one file in it. Of two processes that try, one changes nothing."""

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    @abstractmethod
    def writer(self) -> contextlib.AbstractContextManager[BinaryIO]:
        """The file appears whole or not at all."""

    @abstractmethod
    def remove(self) -> None:
        """A file that is not there is no fault."""

    @abstractmethod
    def move_to(self, other: Self) -> None:
        """Raises FileNotFoundError if there is no such file."""

    @abstractmethod
    def below(self) -> Iterator[str]:
        """The paths of all files in this folder and its subfolders, relative to it."""

    def is_file(self) -> bool:
        return self.state() is not None

    def states(self, paths: Sequence[str]) -> list[FileState | None]:
        """Of some files below this folder."""
        return [(self / path).state() for path in paths]

    def visible_files(self) -> list[Self]:
        """In the order of their names, and without a killed writer's temporaries."""
        return [self / name for name in sorted(self.below()) if not name.startswith(".")]

    def remove_temporaries(self, paths: Sequence[str] | None = None) -> None:  # noqa: B027
        """Those that killed writers of these files below it left, or of any. A store has none."""


@dataclass(frozen=True)
class LocalLocation(Location):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.path / name)

    @property
    def parent(self) -> Self:
        return type(self)(self.path.parent)

    @property
    def name(self) -> str:
        return self.path.name

    def state(self) -> FileState | None:
        stamp = file_stamp(str(self.path))
        return stamp and FileState(stamp.size, stamp.text)

    def is_dir(self) -> bool:
        return os.path.isdir(self.path)

    def read(self) -> bytes:
        return self.path.read_bytes()

    def reader(self) -> BinaryIO:
        return self.path.open("rb")

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        found = []
        for path, start, stop in ranges:
            with open(f"{self.path}/{path}", "rb") as file:
                file.seek(start)
                found.append(file.read(stop - start))
        return found

    def create_with(self, name: str, data: bytes) -> None:
        # A folder cannot take the name of one that has a file in it, so only one rename holds.
        if not self.is_dir():
            draft = temporary_for(self.path)
            try:
                type(self)(draft / name).write(data)
                with contextlib.suppress(OSError):
                    draft.rename(self.path)
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def write(self, data: bytes) -> None:
        while True:
            try:
                with self.writer() as file:
                    file.write(data)
                return
            except FileNotFoundError as error:
                if not error.filename2:  # else another process took the temporary for a leftover
                    raise

    def writer(self) -> contextlib.AbstractContextManager[BinaryIO]:
        return atomic_file(self.path)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def move_to(self, other: Self) -> None:
        self.path.stat()
        other.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.rename(other.path)

    def below(self) -> Iterator[str]:
        for folder, _, names in os.walk(self.path):
            yield from (os.path.relpath(os.path.join(folder, name), self.path) for name in names)

    def remove_temporaries(self, paths: Sequence[str] | None = None) -> None:
        if paths is None:
            return remove_temporaries(self.path)
        for folder, names in _by_folder(paths):
            remove_temporaries(self.path / folder, names)


class _StoreClients:
    """A client of its own in each process, since none survives a fork."""

    def __init__(self, url: str) -> None:
        self.url, self._clients = url, dict[int, Any]()

    def __reduce__(self) -> tuple[Any, ...]:
        return _StoreClients, (self.url,)

    @contextlib.contextmanager
    def client(self) -> Iterator[Any]:
        try:
            if (process := os.getpid()) not in self._clients:
                self._clients[process] = fsspec.core.url_to_fs(self.url)[0]
            self._clients[process].invalidate_cache()  # other ranks write here too
            yield self._clients[process]
        except (FileNotFoundError, FileExistsError):
            raise
        except Exception as error:
            raise self.fault(error) from None

    def fault(self, error: Exception) -> StoreError:
        return StoreError(f"cannot use {mask(self.url)}: {mask(describe(error), self.url)}")


@dataclass(frozen=True)
class RemoteLocation(Location):
    """Needs neither rename nor append."""

    store: _StoreClients
    scheme: str
    path: str

    def __str__(self) -> str:
        url = f"{self.scheme}://{self.path.lstrip('/')}"
        return mask(url) if "@" in self.path.partition("/")[0] else url

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.store, self.scheme, f"{self.path}/{name}")

    @property
    def parent(self) -> Self:
        above = self.path.rpartition("/")[0]
        return type(self)(self.store, self.scheme, above) if above else self

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def state(self) -> FileState | None:
        return _state_in(self._details())

    def states(self, paths: Sequence[str]) -> list[FileState | None]:
        """One listing serves all that are in one folder."""
        found: dict[str, Any] = {}
        for folder, names in _by_folder(paths):
            inside = self / folder if folder else self
            if len(names) == 1:
                found[(inside / names[0]).path] = (inside / names[0])._details()
                continue
            with contextlib.suppress(FileNotFoundError), self.store.client() as client:
                found |= client.find(inside.path, detail=True)
        return [_state_in(found.get((self / path).path, {})) for path in paths]

    def is_dir(self) -> bool:
        return self._details().get("type") == "directory"

    def read(self) -> bytes:
        with self.store.client() as client:
            return bytes(client.cat_file(self.path))

    @contextlib.contextmanager
    def reader(self) -> Iterator[Any]:
        with self.store.client() as client:
            file = client.open(self.path, "rb", block_size=_PIECE)
        with file:
            yield file

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        paths, starts, stops = map(list, zip(*ranges))
        with self.store.client() as client:
            found = client.cat_ranges([f"{self.path}/{path}" for path in paths], starts, stops)
            for each in found:
                if isinstance(each, Exception):
                    raise each
        return list(found)

    def create_with(self, name: str, data: bytes) -> None:
        """A store may answer a write that meets another with 409, which means "try again"."""
        for wait in (*_WAITS_AFTER_CONFLICTS, None):
            try:
                if not (self / name).is_file():
                    with contextlib.suppress(FileExistsError):
                        (self / name).write(data, mode="create")
                return
            except StoreError as error:
                if wait is None or isinstance(error.__context__, FileNotFoundError):
                    raise
                time.sleep(wait)

    def write(self, data: bytes, **options: str) -> None:
        with self._changing() as client:
            client.pipe_file(self.path, data, **options)

    @contextlib.contextmanager
    def writer(self) -> Iterator[Any]:
        upload = _Upload(self.path, self._changing)
        try:
            yield upload
            upload.commit()
        except BaseException:
            with contextlib.suppress(StoreError):
                upload.discard()
            raise

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError), self.store.client() as client:
            client.rm_file(self.path)

    def move_to(self, other: Self) -> None:
        with self.reader() as old, other.writer() as new:
            shutil.copyfileobj(old, new)
        self.remove()

    def below(self) -> Iterator[str]:
        found: list[str] = []
        with contextlib.suppress(FileNotFoundError), self.store.client() as client:
            found = client.find(self.path)
        inside = f"{self.path}/"
        return (path.removeprefix(inside) for path in found if path.startswith(inside))

    def _details(self) -> dict[str, Any]:
        # fsspec's own `isfile` answers a network fault with False.
        with contextlib.suppress(FileNotFoundError), self.store.client() as client:
            return dict(client.info(self.path))
        return {}

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Any]:
        try:
            with self.store.client() as client:
                # Object stores have no folders, and s3fs would make a bucket of a mistyped name.
                if not client.async_impl:
                    client.makedirs(self.parent.path, exist_ok=True)
                yield client
        except FileNotFoundError as error:
            raise self.store.fault(error) from None


class _Upload:
    """Sends a file piece by piece. One that is smaller than a piece takes one request."""

    def __init__(self, path: str, client: Callable[[], Any]) -> None:
        self._path, self._client, self._waiting = path, client, io.BytesIO()
        self._file: Any = None

    def write(self, data: bytes) -> int:
        count = self._waiting.write(data)
        if self._waiting.tell() >= _PIECE:
            self._send()
        return count

    def commit(self) -> None:
        if self._file is not None:
            self._send()
        with self._client() as client:
            if self._file is None:
                client.pipe_file(self._path, self._waiting.getvalue())
            else:
                self._file.close()
                self._file.commit()

    def discard(self) -> None:
        if self._file is not None:
            with self._client() as client:
                self._file.close()
                self._file.discard()
                if not client.async_impl and client.exists(self._path):  # some show half a file
                    client.rm_file(self._path)

    def _send(self) -> None:
        with self._client() as client:
            if self._file is None:
                self._file = client.open(self._path, "wb", block_size=_PIECE, autocommit=False)
            data, self._waiting = self._waiting.getvalue(), io.BytesIO()
            self._file.write(data)


def _state_in(details: dict[str, Any]) -> FileState | None:
    if details.get("type") != "file":
        return None
    version = version_in(details) or str(details.get("created", ""))
    return FileState(details.get("size") or 0, version)


def _by_folder(paths: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    pairs = sorted(map(posixpath.split, paths))
    for folder, group in itertools.groupby(pairs, lambda pair: pair[0]):
        yield folder, [name for _, name in group]


def location_of(folder: str | os.PathLike[str]) -> Location:
    """A path, or a URL that fsspec serves."""
    text = os.fspath(folder)
    scheme = scheme_of(text)
    if scheme == "file" or not looks_like_url(text):
        return LocalLocation(local_output(text).absolute())
    if not scheme or not stores.serves(scheme):
        shown = mask(re.sub(":/+", "://", text, count=1))
        raise ConfigError(
            f"{shown} cannot be a job's folder. Name a local path, or give the URL of one store "
            "that can list and write, such as s3://bucket/folder, as a string"
        )
    store = _StoreClients(text)
    with store.client():
        path = fsspec.core.url_to_fs(text)[1]
    return RemoteLocation(store, scheme, path.rstrip("/"))
