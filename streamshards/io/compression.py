"""Compressed streams, recognised by their first bytes."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable
from typing import Any

from ..core.errors import BadData, is_local_fault
from ..core.limits import Limits
from ..core.members import ARRAY_FIELDS
from .remote.connection import BLOCK
from .streams import Stream

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_FORMATS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x5d\0\0": lzma.open,  # the .lzma that came before .xz
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"\x50\x2a\x4d\x18": zstd.open,  # pzstd starts with a skippable frame
}


def is_compressed(start: bytes) -> bool:
    return start.startswith(tuple(_FORMATS))


def decompress(start: bytes, rest: Stream, limits: Limits) -> Stream | None:
    """The decompressed stream, if `start` begins a compressed one."""
    for magic, opener in _FORMATS.items():
        if start.startswith(magic):
            return _Decompressed(opener(io.BufferedReader(_Rejoined(start, rest), BLOCK)), limits)
    return None


def gunzip(data: bytes, kind: str, limits: Limits) -> bytes:
    """A member whose name has `.gz` after the extension `kind`."""
    limit = "member_bytes" if kind in ARRAY_FIELDS else "text_bytes"
    unpacked, content = gzip.GzipFile(fileobj=io.BytesIO(data)), bytearray()
    while block := unpacked.read(1 << 16):
        content += block
        if len(content) > getattr(limits, limit):
            raise BadData(limits.refusal(limit, f"the {kind} member unpacks to more bytes"))
    return bytes(content)


class _Rejoined(io.RawIOBase):
    def __init__(self, start: bytes, rest: Stream) -> None:
        self._left, self._rest = memoryview(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        self._left = self._left or memoryview(self._rest.read(len(target)))
        count = min(len(target), len(self._left))
        target[:count], self._left = self._left[:count], self._left[count:]
        return count


class _Decompressed:
    def __init__(self, file: Any, limits: Limits) -> None:
        self._file, self._limits = file, limits
        self._total = 0

    def read(self, size: int, /) -> bytes:
        try:
            block: bytes = self._file.read1(BLOCK)
        except EOFError:
            raise BadData("the compressed data is cut short") from None
        except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if is_local_fault(error):
                raise
            raise BadData(f"the compressed data is damaged ({error})") from None
        self._total += len(block)
        if self._total > self._limits.decompressed_bytes:
            raise BadData(self._limits.refusal("decompressed_bytes", "it unpacks to more bytes"))
        return block

    def close(self) -> None:
        self._file.close()
