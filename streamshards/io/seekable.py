"""A file, local or remote, of which any stretch can be read."""

import io
import os
from collections.abc import Callable
from typing import Any, TypeVar

from ..core.concurrency import CancelScope
from ..core.errors import BadData
from ..core.urls import local_path, scheme_of
from .content_digests import file_stamp
from .opening import Transport
from .remote import stores
from .remote.connection import Head, Interrupted
from .remote.hub import hub_request, is_on_hub
from .remote.ranges import HttpRanges, Ranges, StoreRanges
from .streams import pause_after

T = TypeVar("T")


def is_seekable(url: str) -> bool:
    """A file that is missing counts, since reading it will say so."""
    if (path := local_path(url)) is not None:
        return os.path.isfile(path) or not os.path.exists(path)
    return scheme_of(url) in ("http", "https") or stores.serves(scheme_of(url))


class SeekableFile(io.RawIOBase):
    """Each read is one request, with the transport's retries. Faults are BadData or OSError."""

    def __init__(self, url: str, transport: Transport, scope: CancelScope | None = None) -> None:
        self._transport, self._scope, self._at = transport, scope or CancelScope(), 0
        self._ranges: Ranges | None = None
        self._url = url

    def head(self) -> Head:
        return self._with_retries(lambda ranges: ranges.head())

    @property
    def size(self) -> int:
        if (size := self.head().size) is None:
            raise BadData("the store does not state the file's size")
        return size

    def read_range(self, start: int, stop: int) -> bytes:
        return self._with_retries(lambda ranges: ranges.fetch(start, stop)) if start < stop else b""

    def read(self, size: int = -1, /) -> bytes:
        data = self.read_range(self._at, self.size if size < 0 else min(self._at + size, self.size))
        self._at += len(data)
        return data

    def readinto(self, target: Any) -> int:
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._at = offset + (self.size if whence == os.SEEK_END else whence and self._at)
        return self._at

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        if self._ranges:
            self._ranges.close()
        super().close()

    def _with_retries(self, call: Callable[[Ranges], T]) -> T:
        failures, retries = 0, self._transport.retries
        while True:
            self._scope.check()
            try:
                self._ranges = self._ranges or _ranges_of(self._url, self._transport.timeout)
                return call(self._ranges)
            except Interrupted as failure:
                if (failures := failures + 1) > retries:
                    raise BadData(f"{failure} ({failures} tries; see retries=)") from None
                self._scope.sleep(pause_after(failure, failures))


def _ranges_of(url: str, timeout: float) -> Ranges:
    if (path := local_path(url)) is not None:
        return _LocalRanges(path)
    if scheme_of(url) == "hf" or is_on_hub(url):
        address, token = hub_request(url)
        return HttpRanges(address, timeout, token)
    return HttpRanges(url, timeout) if scheme_of(url) in ("http", "https") else StoreRanges(url)


class _LocalRanges:
    def __init__(self, path: str) -> None:
        self._path = path

    def head(self) -> Head:
        if (stamp := file_stamp(self._path)) is None:
            raise BadData("there is no such file")
        return Head(0, stamp.size, stamp.text)

    def fetch(self, start: int, stop: int) -> bytes:
        with open(self._path, "rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def close(self) -> None:
        pass
