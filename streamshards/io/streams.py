"""Byte streams: a local file, and a remote object that survives broken connections."""

import logging
import os
import stat
import time
import zlib
from typing import Protocol

from ..core.concurrency import Background, CancelScope
from ..core.errors import BadData, MalformedData
from ..core.masking import mask, printable
from .remote.connection import CHANGED, Connect, Head, Interrupted

log = logging.getLogger("streamshards")
_FIRST_BACKOFF, _LONGEST_BACKOFF, _LONGEST_RETRY_AFTER = 0.5, 30.0, 600.0
_BLOCKS_AHEAD = 2


class Stream(Protocol):
    def read(self, size: int, /) -> bytes:
        """Some bytes, about `size` if it can choose. Empty only at the end."""

    def close(self) -> None: ...


class LocalStream:
    def __init__(self, path: str, offset: int) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        details = os.fstat(self._file.fileno())
        self.seekable = stat.S_ISREG(details.st_mode)
        self._size = details.st_size
        self.read = self._file.read
        self.close = self._file.close
        if offset:
            self.skip(offset)

    def read_at(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def skip(self, count: int) -> None:
        if self._file.seek(count, os.SEEK_CUR) > self._size:
            self.close()
            raise MalformedData(
                f"the shard is cut short: it ends at byte {self._size:,}, in a member"
            )


def pause_after(failure: Interrupted, failures: int) -> float:
    backoff: float = min(_FIRST_BACKOFF * 2 ** min(failures - 1, 10), _LONGEST_BACKOFF)
    return max(backoff, min(failure.not_before - time.monotonic(), _LONGEST_RETRY_AFTER))


class RemoteStream:
    """Starts fetching at once. After a failure it goes on from the byte that it had reached.

    A source that can only start again is read up to that byte and compared by checksum.
    """

    def __init__(
        self,
        url: str,
        offset: int,
        connect: Connect,
        retries: int,
        timeout: float,
        scope: CancelScope,
    ) -> None:
        self._url, self._connect, self._scope = url, connect, scope
        self._retries, self._timeout = retries, timeout
        self._origin = self._reached = offset
        self._checksum = 0
        self._failures = 0
        self._first: Head | None = None
        self._doubted_end = -1
        self._reconnect()

    def read(self, size: int, /) -> bytes:
        while True:
            try:
                return self._next_block()
            except TimeoutError as stall:
                self._retry(Interrupted(f"{stall}; raise timeout= if the source is that slow"))
            except Interrupted as failure:
                self._retry(failure)

    def close(self) -> None:
        self._blocks.close(patience=0.5)

    def _reconnect(self) -> None:
        # With no version to compare, only the checksum shows that the object is unchanged.
        unversioned = self._first is not None and self._first.version is None
        offset = self._origin if unversioned else self._reached
        url, connect, timeout = self._url, self._connect, self._timeout
        self._blocks = Background(
            lambda scope: connect(url, offset, timeout, scope), _BLOCKS_AHEAD, self._scope, "fetch"
        )
        self._at = offset
        self._replayed = 0

    def _retry(self, failure: Interrupted) -> None:
        self.close()
        self._failures += 1
        if self._failures > self._retries:
            tries = f" ({self._failures} tries; see retries=)" if self._retries else ""
            raise BadData(f"{failure}{tries}") from None
        wait = pause_after(failure, self._failures)
        reason = printable(mask(f"{self._url}: {failure}", self._url))
        log.info("%s; going on from byte %d in %.1f s", reason, self._reached, wait)
        self._scope.sleep(wait)
        self._reconnect()

    def _next_block(self) -> bytes:
        while True:
            try:
                block = self._blocks.get(self._timeout)
            except StopIteration:
                self._check_end()
                return b""
            if isinstance(block, Head):
                self._check_head(block)
            elif block := self._pass_over_delivered(block):
                self._at = self._reached = self._reached + len(block)
                self._checksum = zlib.crc32(block, self._checksum)
                self._failures = 0
                return block

    def _check_head(self, head: Head) -> None:
        if self._first is None or self._reached == self._origin:
            self._first = head
        for before, now in ((self._first.size, head.size), (self._first.version, head.version)):
            if before is not None and now is not None and before != now:
                raise BadData(CHANGED)
        if head.start > self._at:
            raise BadData(f"the server sent bytes from {head.start:,}, not from {self._at:,}")
        self._at = head.start
        self._comparable = head.start <= self._origin

    def _pass_over_delivered(self, block: bytes) -> bytes:
        old = min(len(block), self._reached - self._at)
        if old:
            before_origin = min(old, max(0, self._origin - self._at))
            self._replayed = zlib.crc32(block[before_origin:old], self._replayed)
            self._at += old
            if self._at == self._reached and self._comparable and self._replayed != self._checksum:
                raise BadData(CHANGED)
        return block[old:]

    def _check_end(self) -> None:
        assert self._first is not None
        size = self._first.size
        if self._at < self._reached or (size is not None and self._at < size):
            raise Interrupted(f"the data ends early, at byte {self._at:,}")
        # With no stated length, an end counts once a second connection ends at the same byte.
        if not self._first.end_is_certain and self._retries and self._doubted_end != self._at:
            self._doubted_end = self._at
            raise Interrupted("the connection closed, and the server states no length")
