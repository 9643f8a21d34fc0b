"""The rows of some manifests by number, as one scan found them.

However many the manifests are, they share one index and one file of rows that had to be copied.
"""

import bisect
import functools
import hashlib
import os
import struct
import weakref
import zlib
from collections.abc import Sequence
from typing import IO

from ...core.errors import BadData, ConfigError, DataError, describe, is_local_fault, local_fault
from ...core.limits import Limits
from ...io.scratch import discard, scratch_faults, scratch_file
from .scanning import scan

_PLACE = struct.Struct("<QQQI??")  # offset, size, line, checksum, is a copy, is a fault
_MOST_OPEN = 32
_ROWS_AT_ONCE = 1000


class Rows:
    def __init__(self, paths: Sequence[str], limits: Limits) -> None:
        self._paths = [os.path.abspath(path) for path in paths]
        self._stamps = [_stamp(path) for path in paths]
        self._index, self._copies = self._temporary(), self._temporary()
        self._descriptor = functools.lru_cache(_MOST_OPEN)(_Descriptor)
        self._starts = [0]
        self.digests = [self._add(path, limits) for path in paths]
        self.count = self._starts[-1]

    def locate(self, index: int) -> tuple[int, int]:
        """The number of a row's file, and the row's number there."""
        file = bisect.bisect(self._starts, index) - 1
        return file, index - self._starts[file]

    def read(self, index: int, file: int) -> tuple[bytes, int, bool]:
        """A row, its line, and whether it is only the reason why that line is no row."""
        place = os.pread(self._index.fileno(), _PLACE.size, index * _PLACE.size)
        offset, size, line, checksum, is_copy, is_fault = _PLACE.unpack(place)
        if is_copy:
            return os.pread(self._copies.fileno(), size, offset), line, is_fault
        path = self._paths[file]
        try:
            descriptor = self._descriptor(path)
            data = os.pread(descriptor.number, size, offset)
        except OSError as error:
            if is_local_fault(error):
                raise local_fault(path, None, "read", describe(error)) from error
            raise _changed(path, describe(error)) from None
        if zlib.crc32(data) != checksum:
            raise _changed(path, f"line {line} is not what it was")
        return data, line, False

    def is_stale(self) -> bool:
        """A manifest that is gone may still be open, so that is no reason to scan again."""
        return any(
            _stamp(path) not in (then, None) for path, then in zip(self._paths, self._stamps)
        )

    def _temporary(self) -> IO[bytes]:
        file = scratch_file(self._paths[0])
        weakref.finalize(self, discard, file)
        return file

    def _add(self, path: str, limits: Limits) -> str:
        digest, count, copied = hashlib.sha256(), 0, self._copies.tell()
        places: list[bytes] = []
        copies: list[bytes] = []
        try:
            for count, (data, line, offset, is_fault) in enumerate(scan(path, limits), 1):
                digest.update(data)
                if is_copy := offset is None:
                    offset, copied = copied, copied + len(data)
                    copies.append(data)
                checksum = zlib.crc32(data)
                places.append(_PLACE.pack(offset, len(data), line, checksum, is_copy, is_fault))
                if count % _ROWS_AT_ONCE == 0:
                    self._store(places, copies, path)
        except (BadData, OSError, MemoryError) as error:
            if is_local_fault(error):
                raise local_fault(path, None, "read", describe(error)) from error
            raise ConfigError(f"cannot read the manifest {path}: {describe(error)}") from None
        self._store(places, copies, path)
        self._starts.append(self._starts[-1] + count)
        return digest.hexdigest()[:16]

    def _store(self, places: list[bytes], copies: list[bytes], path: str) -> None:
        with scratch_faults(path):
            for file, pieces in ((self._index, places), (self._copies, copies)):
                file.writelines(pieces)
                file.flush()
                pieces.clear()


class _Descriptor:
    """Closed once neither the cache nor a reading thread holds it."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


def _changed(path: str, how: str) -> DataError:
    reason = f"the manifest changed while it was being read: {how}"
    return DataError(path, None, "read", reason, "A new pass reads it as it is now.")


def _stamp(path: str) -> tuple[int, ...] | None:
    """A copy may keep the size and the time of what it replaces, but not the time of change."""
    try:
        details = os.stat(path)
    except OSError:
        return None
    return details.st_ino, details.st_size, details.st_mtime_ns, details.st_ctime_ns
