"""A streaming tar reader that tells a whole archive from a cut or damaged one."""

import contextlib
import functools
import itertools
import re
import struct
import time
from collections.abc import Iterator
from typing import TypeAlias
from zlib import adler32

from ...core.errors import BadData, MalformedData
from ...core.limits import Limits
from ...io.compression import decompress
from ...io.connection import BLOCK
from ...io.streams import LocalStream, Stream

Member: TypeAlias = tuple[str, int, bytes | None, str | None]

_ZEROS = bytes(512)
# A usual read stays in the processor's cache. After a slow one, which waited for the storage or
# for the GIL, reads grow past that.
_SMALL_READ, _USUAL_READ, _LARGEST_READ, _SLOW_SECONDS = 2048, BLOCK // 4, 4 * BLOCK, 0.002
_FIELDS = struct.Struct("100s24x11sB12x8sB188xB").unpack_from
_TIME_RECORD = re.compile(rb"(\d\d) mtime=[\d.]+\n")
_PLAIN_FILE, _PAX = b"0x"
_FILE = frozenset(b"0\x007")
_NO_DATA = frozenset(b"123456")
_NO_MEMBER = frozenset(b"3456DVAEIN")
_EXTENSION = frozenset(b"xXgLK")
_SPARSE = "it is a sparse file; make the shard without --sparse"
_UNREADABLE = {
    ord("1"): "it is a hard link; make the shard with tar --hard-dereference",
    ord("2"): "it is a symbolic link; make the shard with tar --dereference",
    ord("S"): _SPARSE,
    ord("M"): "it continues a file of another volume",
}
# tar pads to a record: 10 KiB unless told otherwise. More zeros than these are a hole.
_LONGEST_GAP, _LONGEST_PADDING = 10240 + 512, 2 << 20


class TarReader:
    """Iterate for `(name, offset, payload, problem)`.

    `offset` is where a new reader may start to find this member. In a compressed archive there
    is no such place but 0. `payload` is None if the bytes are not at hand: `payload()` then reads
    them. `problem` says why a member has no bytes to give.
    """

    def __init__(self, stream: Stream, limits: Limits, offset: int = 0) -> None:
        self._stream, self._limits = stream, limits
        self._buffer, self._at, self._base = b"", 0, offset
        self._block = _SMALL_READ
        self._size = self._unread = 0
        self.compressed = False

    def __iter__(self) -> Iterator[Member]:
        return itertools.chain.from_iterable(self._groups())

    def _groups(self) -> Iterator[list[Member]]:
        if self._base == 0:
            self._recognise()
        extended: dict[bytes, bytes] = {}
        start = self._base + self._at
        while True:
            if start == self._base + self._at:
                if self._at == len(self._buffer):
                    self._refill(512)
                yield (members := self._plain_members())
                self._skip_unread()
                start = self._base + self._at
                if members:
                    continue
            header = self._take(512)
            if header == _ZEROS and not extended:
                if not self._another_archive_follows():
                    return
                start = self._base + self._at
                continue
            size = self._checked_size(header)
            kind = header[156]
            if kind in _EXTENSION:
                self._extend(extended, kind, size)
                continue
            name = header[:100].partition(b"\0")[0]
            if header[345] and header[257:263] == b"ustar\0":
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            problem = None
            if extended or kind not in _FILE:
                name, size, problem = self._amend(extended, header, name, size)
                extended = {}
            if size > self._limits.member_bytes:
                problem = self._limits.refusal("member_bytes", f"it has {size:,} bytes")
            self._size, self._unread = size, size + 511 & -512
            if kind not in _NO_MEMBER and name[-1:] != b"/":
                yield [(name.decode("utf-8", "surrogateescape"), start, None, problem)]
            self._skip_unread()
            start = self._base + self._at

    def payload(self) -> bytes:
        self._unread -= self._size
        return self._take(self._size)

    def _plain_members(self) -> list[Member]:
        """The files that begin in the buffer, up to one whose header is unusual in any way."""
        members: list[Member] = []
        buffer, base = self._buffer, self._base
        start = at = self._at
        last, largest = len(buffer), self._limits.member_bytes
        try:
            while at + 512 <= last:
                header = buffer[at : (at := at + 512)]
                name, digits, twelfth_digit, checksum, kind, has_prefix = _FIELDS(header)
                size = int(digits, 8)
                if adler32(header) & 65535 != _adler_of(checksum) or twelfth_digit or has_prefix:
                    break
                end = at + (size + 511 & -512)
                if kind == _PLAIN_FILE and 0 <= size <= largest:
                    name = name.partition(b"\0")[0].decode()
                    if name[-1] == "/":
                        break
                    if end > last:
                        members.append((name, base + start, None, None))
                        self._size, self._unread, start = size, end - at, at
                        break
                    members.append((name, base + start, buffer[at : at + size], None))
                    start = end
                elif kind != _PAX or not _is_only_a_time(buffer, at, size):
                    break
                at = end
        except (ValueError, IndexError):
            pass
        self._at = start
        return members

    def _take(self, count: int) -> bytes:
        at = self._at
        if at + count <= len(self._buffer):
            self._at = at + count
            return self._buffer[at : at + count]
        parts = [memoryview(self._buffer)[at:]]
        count -= len(parts[0])
        while count:
            if not self._refill(count):
                raise self._cut()
            self._at = min(count, len(self._buffer))
            parts.append(memoryview(self._buffer)[: self._at])
            count -= self._at
        return b"".join(parts)

    def _skip_unread(self) -> None:
        count, self._unread = self._unread - (len(self._buffer) - self._at), 0
        if count > 0 and isinstance(self._stream, LocalStream) and self._stream.seekable:
            self._stream.skip(count)
            self._base += len(self._buffer) + count
            self._buffer, self._at = b"", 0
            self._block = _SMALL_READ if count > 512 else self._block
            return
        while count > 0:
            if not self._refill(0):
                raise self._cut()
            count -= len(self._buffer)
        self._at = len(self._buffer) + count

    def _refill(self, wanted: int) -> bool:
        # Reads grow while payloads are wanted, and shrink to headers while they are skipped.
        self._base += len(self._buffer)
        self._buffer, self._at, start = b"", 0, time.perf_counter()
        self._buffer = self._stream.read(min(wanted + self._block, 16 * BLOCK))
        if time.perf_counter() - start > _SLOW_SECONDS:
            self._block = min(4 * self._block, _LARGEST_READ)
        else:
            self._block = min(2 * self._block, max(_USUAL_READ, self._block * 7 // 8))
        return bool(self._buffer)

    def _peek(self, count: int) -> bytes:
        while len(self._buffer) - self._at < count and (block := self._stream.read(self._block)):
            self._buffer += block
        return self._buffer[self._at : self._at + count]

    def _cut(self) -> BadData:
        return MalformedData(
            f"the shard is cut short: it ends at byte {self._base:,} with no end marker"
        )

    def _recognise(self) -> None:
        start = self._peek(512)
        if not _is_header(start) and (
            inner := decompress(self._buffer, self._stream, self._limits)
        ):
            self._stream, self._buffer, self.compressed = inner, b"", True
            start = self._peek(512)
        if not start:
            raise BadData("the shard is empty (0 bytes)")
        if start != _ZEROS and not _is_header(start):
            raise BadData(f"it is no tar, or cut or damaged at its start: it begins {start[:40]!r}")

    def _checked_size(self, header: bytes) -> int:
        with contextlib.suppress(ValueError):
            stated = int(header[124:136].rstrip(b"\0"), 8)
            if adler32(header) & 65535 == _adler_of(header[148:156]) and stated >= 0:
                return stated
        size = _number(header[124:136])
        if size is None or not _is_header(header):
            raise MalformedData(
                f"the tar header at byte {self._base + self._at - 512:,} is damaged"
            )
        return size

    def _extend(self, extended: dict[bytes, bytes], kind: int, size: int) -> None:
        if size > self._limits.header_bytes:
            raise BadData(self._limits.refusal("header_bytes", f"a header has {size:,} bytes"))
        data = self._take(size + 511 & -512)[:size]
        if kind == ord("L"):
            extended[b"path"] = data.partition(b"\0")[0]
        elif kind in b"xX":
            extended.update(_pax_records(data))

    def _amend(
        self, extended: dict[bytes, bytes], header: bytes, name: bytes, size: int
    ) -> tuple[bytes, int, str | None]:
        kind = header[156]
        name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or name
        if stated := extended.get(b"size"):
            if not stated.isdigit() or len(stated) > 19:
                raise BadData(f"a PAX header is damaged: it gives the size {stated[:40]!r}")
            size = int(stated)
        more_sparse_map = kind == ord("S") and header[482]
        while more_sparse_map:
            more_sparse_map = self._take(512)[504]
        problem = _SPARSE if b"GNU.sparse" in extended else _UNREADABLE.get(kind)
        return name, 0 if kind in _NO_DATA else size, problem

    def _another_archive_follows(self) -> bool:
        """Reads past an end marker, so that a command or a checksum can still object."""
        marker = self._base + self._at - 512
        gap = 512
        while (block := self._peek(512)) == _ZEROS and gap <= _LONGEST_PADDING:
            self._take(512)
            gap += 512
        if len(block) < 512 and not any(block):
            return False
        if 1024 <= gap <= _LONGEST_GAP and _is_header(block):
            return True
        raise MalformedData(
            f"the shard is damaged or incomplete: it goes on after the zeros at byte {marker:,}"
        )


@functools.lru_cache(1 << 14)
def _adler_of(checksum: bytes) -> int:
    """Adler-32's low half is 1 + the sum of the bytes, and far quicker than sum()."""
    return int(checksum[:6], 8) - 256 + sum(checksum) + 1


def _is_only_a_time(buffer: bytes, at: int, size: int) -> bool:
    """webdataset's writer puts such a PAX header before every member."""
    match = _TIME_RECORD.fullmatch(buffer, at, at + size)
    return match is not None and int(match[1]) == size


def _number(field: bytes) -> int | None:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip() or b"0"
    return None if digits.strip(b"01234567") else int(digits, 8)


def _is_header(block: bytes) -> bool:
    if len(block) < 512:
        return False
    rest = block[:148] + block[156:]
    unsigned = sum(rest) + 256
    signed = unsigned - 256 * sum(byte > 127 for byte in rest)  # as some old tars add
    return _number(block[148:156]) in (unsigned, signed)


def _pax_records(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 0
    while at < len(data) and data[at]:
        digits = data[at : at + 12].partition(b" ")[0]
        end = at + int(digits) if digits.isdigit() else at
        key, equals, value = data[at + len(digits) + 1 : end].partition(b"=")
        if not equals or end > len(data) or not value.endswith(b"\n"):
            raise BadData("a PAX header is damaged")
        if key.startswith(b"GNU.sparse."):
            yield b"GNU.sparse", b""
        if key in (b"path", b"size", b"GNU.sparse.name"):
            yield key, value[:-1]
        at = end
