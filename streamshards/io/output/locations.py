"""Files of an output folder, on a disk or in any store of fsspec."""

import contextlib
import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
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
from .atomic import atomic_file, local_output, looks_like_url, remove_temporaries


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

    def write(self, data: bytes) -> None:
        with self.writer() as file:
            file.write(data)

    def visible_files(self) -> list[Self]:
        """In the order of their names, and without a killed writer's temporaries."""
        return [self / name for name in sorted(self.below()) if not name.startswith(".")]

    def remove_temporaries(self) -> None:  # noqa: B027 - a store has none
        """Those that a killed writer of this file left."""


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

    def remove_temporaries(self) -> None:
        remove_temporaries(self.path)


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
    """Needs neither rename nor append: each file is written in one request."""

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
        details = self._details()
        if details.get("type") != "file":
            return None
        version = version_in(details) or str(details.get("created", ""))
        return FileState(details.get("size") or 0, version)

    def is_dir(self) -> bool:
        return self._details().get("type") == "directory"

    def read(self) -> bytes:
        with self.store.client() as client:
            return bytes(client.cat_file(self.path))

    @contextlib.contextmanager
    def writer(self) -> Iterator[BinaryIO]:
        yield (file := io.BytesIO())
        self._put(file.getvalue())

    def create(self, data: bytes) -> None:
        """Leaves a file that is there as it is, even if another process has only just made it."""
        with contextlib.suppress(FileExistsError):
            self._put(data, mode="create")

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError), self.store.client() as client:
            client.rm_file(self.path)

    def move_to(self, other: Self) -> None:
        other.write(self.read())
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

    def _put(self, data: bytes, **options: str) -> None:
        try:
            with self.store.client() as client:
                # Object stores have no folders, and s3fs would make a bucket of a mistyped name.
                if not client.async_impl:
                    client.makedirs(self.parent.path, exist_ok=True)
                client.pipe_file(self.path, data, **options)
        except FileNotFoundError as error:
            raise self.store.fault(error) from None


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
