"""What tells one shard's content from another's. A shard that cannot be read gives None."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from ..core.concurrency import CancelScope
from ..core.errors import BadData
from ..core.limits import Limits
from ..core.urls import scheme_of
from .compression import decompress
from .opening import connector_for
from .remote import stores
from .remote.connection import BLOCK, Head, Interrupted
from .streams import LocalStream

END_BYTES = 1 << 16
START_BYTES = 16 << 20


class Stamp(NamedTuple):
    """Changes with every write to a file, and also when the file is only copied."""

    size: int
    modified: int
    changed: int

    @property
    def text(self) -> str:
        return " ".join(map(str, self))


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def file_stamp(path: str) -> Stamp | None:
    """Of a regular file."""
    try:
        details = os.stat(path)
    except (OSError, ValueError):
        return None
    stamp = Stamp(details.st_size, details.st_mtime_ns, details.st_ctime_ns)
    return stamp if stat.S_ISREG(details.st_mode) else None


def ends_digest(path: str) -> str | None:
    """Of a regular file's size and both its ends."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            start, size = file.read(END_BYTES), file.seek(0, os.SEEK_END)
            file.seek(max(0, size - END_BYTES))
            return digest(b"%d %b %b" % (size, start, file.read()))
    except OSError:
        return None


def tar_digests(path: str, limits: Limits, to_the_end: bool) -> tuple[str | None, str | None]:
    """Of the start of the tar in a regular file, however it is compressed, and of all of it."""
    total, start, size = hashlib.sha256(), None, 0
    try:
        with contextlib.closing(LocalStream(path, 0)) as file:
            for block in _unpacked(file, limits):
                if start is None and size + len(block) >= START_BYTES:
                    (start := total.copy()).update(block[: START_BYTES - size])
                    if not to_the_end:
                        break
                total.update(block)
                size += len(block)
    except OSError:
        return None, None
    return (start or total).hexdigest()[:16], total.hexdigest()[:16] if to_the_end else None


def remote_version(url: str, timeout: float) -> str | None:
    """Of the size and the ETag or date that a server states, if it states one."""
    scheme = scheme_of(url)
    if scheme not in ("http", "https") and (scheme in ("", "file") or not stores.serves(scheme)):
        return None
    connect = connector_for(url)
    try:
        with contextlib.closing(connect(url, 0, timeout, CancelScope())) as connection:
            head = next(connection)
    except (BadData, Interrupted):
        return None
    assert isinstance(head, Head)
    return digest(ascii((head.size, head.version)).encode()) if head.version else None


def _unpacked(file: LocalStream, limits: Limits) -> Iterator[bytes]:
    start = file.read(BLOCK)
    # A plain tar starts with a member's name, which may look like any magic number.
    inner = None if start[257:262] == b"ustar" else decompress(start, file, limits)
    if inner is None:
        yield start
    try:
        yield from iter(lambda: (inner or file).read(BLOCK), b"")
    except BadData:
        yield b"damaged"
