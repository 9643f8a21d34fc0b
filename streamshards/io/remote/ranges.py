"""Fetches one stretch of a remote file, over HTTP or from a store."""

import contextlib
import queue
import re
from collections.abc import Callable, Iterator
from typing import Any, Protocol
from urllib.parse import urlsplit

import fsspec
import requests
import urllib3

from ...core.concurrency import CancelScope
from ...core.errors import BadData, describe
from .connection import CHANGED, Head, Interrupted, failure_of, version_in
from .http_answers import hang_up, head_of, request_headers

_WEAK_ETAG = re.compile("^W/")
_NO_RANGES = "the server does not serve ranges of the file, so download it"


class Ranges(Protocol):
    """Both methods may be called from several threads, and raise as a `Connect` does."""

    def head(self) -> Head: ...

    def fetch(self, start: int, stop: int) -> bytes: ...

    def close(self) -> None: ...


class HttpRanges:
    """It remembers where a redirect led, and refuses bytes of another version than the first."""

    def __init__(self, url: str, timeout: float, token: str | None = None) -> None:
        self._url, self._timeout, self._token = url, timeout, token
        self._target: str | None = None
        self._first: Head | None = None
        self._sessions: queue.SimpleQueue[requests.Session] = queue.SimpleQueue()
        self._underway = CancelScope()

    def learn(self, response: requests.Response, head: Head) -> None:
        self._target = response.url if response.history else self._target
        first = self._first = self._first or head
        if (first.size, _strong(first.version)) != (head.size, _strong(head.version)):
            raise BadData(CHANGED)

    def head(self) -> Head:
        if self._first is None:
            self.fetch(0, 1)  # and no HEAD request, which a signed URL does not allow
        assert self._first is not None
        return self._first

    def fetch(self, start: int, stop: int) -> bytes:
        return _in_full(self._request, self.head, start, stop)

    def _request(self, start: int, stop: int) -> bytes:
        target, underway = self._target, self._underway
        headers = request_headers(self._token if self._takes_token(target) else None)
        headers["Range"] = f"bytes={start}-{stop - 1}"
        with (
            self._session() as session,
            session.get(
                target or self._url, headers=headers, stream=True, timeout=self._timeout
            ) as response,
            underway.waking(lambda: hang_up(response)),
        ):
            if target and response.status_code in (400, 401, 403, 410):
                self._target = None
                raise Interrupted("the address that the server gave has expired")
            head = head_of(response, start)
            if response.status_code == 200 or head.start != start or head.size is None:
                raise BadData(_NO_RANGES)
            self.learn(response, head)
            most = stop - start + 1  # one more shows a server that sends too much
            return response.raw.read(most, decode_content=False) if response.ok else b""

    def close(self) -> None:
        underway, self._underway = self._underway, CancelScope()
        underway.cancel()
        with contextlib.suppress(queue.Empty):
            while True:
                self._sessions.get_nowait().close()

    def _takes_token(self, target: str | None) -> bool:
        return not target or urlsplit(target)[:2] == urlsplit(self._url)[:2]

    @contextlib.contextmanager
    def _session(self) -> Iterator[requests.Session]:
        try:
            session = self._sessions.get_nowait()
        except queue.Empty:
            session = requests.Session()
        try:
            yield session
        except (ValueError, requests.TooManyRedirects) as error:
            raise BadData(describe(error)) from None
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise failure_of(error) from None
        finally:
            self._sessions.put(session)


def _in_full(
    request: Callable[[int, int], bytes], head: Callable[[], Head], start: int, stop: int
) -> bytes:
    """A server may answer with only the start of a range."""
    parts = [request(start, stop)]
    at, size = start + len(parts[0]), head().size
    while size is not None and at < min(stop, size):
        if not parts[-1]:
            raise Interrupted(f"the data ends early, at byte {at:,}")
        parts.append(request(at, stop))
        at += len(parts[-1])
    if at > stop:
        raise BadData(_NO_RANGES)
    return b"".join(parts)


def _strong(version: str | None) -> str:
    return _WEAK_ETAG.sub("", version or "")


class StoreRanges:
    """An open file of s3fs refuses another version. Other stores are asked after each range."""

    def __init__(self, url: str) -> None:
        with store_faults():
            self._store, self._path = fsspec.core.url_to_fs(url)
        self.is_concurrent = bool(self._store.async_impl)
        self._pins_version = "s3" in self._store.protocol
        self._first: Head | None = None
        self._files: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def head(self) -> Head:
        self._first = self._first or self._head_now()
        return self._first

    def _head_now(self) -> Head:
        with store_faults():
            for listed in (self._path, self._path.rpartition("/")[0]):
                self._store.invalidate_cache(listed)
            return _head_in(self._store.info(self._path))

    def fetch(self, start: int, stop: int) -> bytes:
        return _in_full(self._request, self.head, start, stop)

    def _request(self, start: int, stop: int) -> bytes:
        first = self.head()
        with store_faults():
            try:
                file = self._files.get_nowait()
            except queue.Empty:
                file = self._store.open(self._path, "rb", cache_type="none")
                if self.is_concurrent and _head_in(file.details) != first:
                    raise BadData(CHANGED) from None
            file.seek(start)
            data: bytes = file.read(stop - start)
        self._files.put(file)
        if not self._pins_version and self._head_now() != first:
            raise BadData(CHANGED)
        return data

    def close(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._files.get_nowait().close()


def _head_in(details: dict[str, Any]) -> Head:
    return Head(0, details.get("size"), version_in(details))


@contextlib.contextmanager
def store_faults() -> Iterator[None]:
    try:
        yield
    except (BadData, Interrupted):
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise BadData(describe(error)) from None
    except Exception as error:
        raise failure_of(error) from None
