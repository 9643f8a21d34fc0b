"""A folder of downloaded shards, shared by processes and bounded in size."""

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import time
import uuid
from pathlib import Path
from typing import BinaryIO

from ...core.errors import BadData
from ..streams import LocalStream, Stream
from .environment import environment_of

log = logging.getLogger("streamshards")
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(?:shard|[0-9a-f]{32}\.part)")


def _mark_used(path: Path) -> None:
    # The kernel's own "now" moves in ticks of milliseconds, which would tie quick uses.
    now = time.time_ns()
    os.utime(path, ns=(now, now))


class ShardCache:
    def __init__(self, folder: Path, size: int | None) -> None:
        self.folder, self.size = folder, size
        self._warned = False

    def path(self, url: str) -> Path:
        digest = hashlib.sha256(os.fsencode("\0".join([url, *environment_of(url)]))).hexdigest()
        return self.folder / f"{digest}.shard"

    def open(self, url: str, offset: int) -> LocalStream | None:
        path = self.path(url)
        try:
            stream = LocalStream(str(path), offset)
        except OSError:
            return None
        except BadData:  # the copy was cut, which says nothing about the shard
            self.forget(url)
            return None
        with contextlib.suppress(OSError):
            _mark_used(path)
        return stream

    def forget(self, url: str) -> None:
        with contextlib.suppress(OSError):
            self.path(url).unlink()

    def give_up(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            log.warning("cannot write to the cache %s (%s); streaming instead", self.folder, error)

    def publish(self, part: Path, final: Path) -> None:
        """Makes room, least recently used out first, and gives `part` its final name."""
        folder = os.open(self.folder, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # some network file systems cannot lock
                fcntl.flock(folder, fcntl.LOCK_EX)
            _mark_used(part)
            part.replace(final)
            shards = sorted(self._sweep())
            excess = 0 if self.size is None else sum(size for _, size, _ in shards) - self.size
            for _, size, path in shards:
                if excess > 0:
                    path.unlink(missing_ok=True)
                    excess -= size
        finally:
            os.close(folder)

    def _sweep(self) -> list[tuple[int, int, Path]]:
        """Lists the shards, and removes the downloads whose writers have died."""
        shards = []
        for path in self.folder.iterdir():
            if not _OWN_FILE.fullmatch(path.name):
                continue
            with contextlib.suppress(OSError):
                details = path.stat()
                if path.suffix == ".shard":
                    shards.append((details.st_mtime_ns, details.st_size, path))
                elif details.st_size:  # an empty one may not be locked yet
                    with path.open("rb") as part:
                        fcntl.flock(part, fcntl.LOCK_SH | fcntl.LOCK_NB)
                        path.unlink()
        return shards


class CachingStream:
    """Copies a stream to the cache as it is read. The copy counts only after `keep`."""

    def __init__(self, stream: Stream, cache: ShardCache, url: str) -> None:
        self._stream, self._cache, self._final = stream, cache, cache.path(url)
        self._part = self._final.with_suffix(f".{uuid.uuid4().hex}.part")
        self._file: BinaryIO | None = None
        try:
            cache.folder.mkdir(parents=True, exist_ok=True)
            self._file = self._part.open("xb")
            with contextlib.suppress(OSError):
                fcntl.flock(self._file, fcntl.LOCK_EX)
        except OSError as error:
            cache.give_up(error)

    def read(self, size: int, /) -> bytes:
        block = self._stream.read(size)
        if self._file:
            try:
                self._file.write(block)
                if self._cache.size is not None and self._file.tell() > self._cache.size:
                    self._discard()
            except OSError as error:
                self._cache.give_up(error)
                self._discard()
        return block

    def keep(self) -> None:
        if self._file:
            try:
                self._file.flush()
                os.fsync(self._file.fileno())
                self._cache.publish(self._part, self._final)
            except OSError as error:
                self._cache.give_up(error)

    def close(self) -> None:
        self._discard()
        self._stream.close()

    def _discard(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):
                self._part.unlink()
            with contextlib.suppress(OSError):
                file.close()
