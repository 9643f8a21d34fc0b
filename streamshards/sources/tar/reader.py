"""A streaming tar reader that tells a whole archive from a cut or damaged one."""

import contextlib
import io
import itertools
import posixpath
import tarfile
import time
from collections.abc import Iterator
from zlib import adler32

from ...core.errors import BadData, MalformedData
from ...core.limits import Limits
from ...io.compression import decompress
from ...io.remote.connection import BLOCK
from ...io.streams import LocalStream, Stream
from ...io.text import refuse_lfs_pointer
from .headers import Link, is_header, link_of, number, pax_records, pax_size
from .plain_members import Member, adler_of, plain_members

_ZEROS = bytes(512)
# A usual read stays in the processor's cache. After a slow one, which waited for the storage or
# for the GIL, reads grow past that.
_SMALL_READ, _USUAL_READ, _LARGEST_READ, _SLOW_SECONDS = 2048, BLOCK // 2, 4 * BLOCK, 0.002
_WORTH_A_READ = 1 << 16
_FILE = frozenset(b"0\x007")
_NO_DATA = frozenset(b"123456")
_NO_MEMBER = frozenset(b"3456DVAEIN")
_EXTENSION = frozenset(b"xXgLK")
_HARD_LINK, _SYMBOLIC_LINK, _SPARSE, _CONTINUED = b"12SM"
# tar pads to a record: 10 KiB unless told otherwise. More zeros than these are a hole.
_LONGEST_GAP, _LONGEST_PADDING = 10240 + 512, 2 << 20


class TarReader:
    """Iterate for `(name, offset, payload, problem)`.

    `offset` is where a new reader may start to find this member. In a compressed archive there
    is no such place but 0. `payload` is None if the bytes are not at hand: `payload()` then reads
    them, and `size` is their number. `problem` says why a member has no bytes to give.
    """

    def __init__(self, stream: Stream, limits: Limits, offset: int = 0) -> None:
        self._stream, self._limits = stream, limits
        self._file = stream if isinstance(stream, LocalStream) and stream.seekable else None
        self._buffer, self._at, self._base = b"", 0, offset
        self._block, self._is_slow = _SMALL_READ, False
        self._size = self._unread = 0
        self._sparse: tuple[bytes, int] | None = None  # the member's headers, and its full size
        self.compressed = False
        self.trailing_bytes = 0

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
                self._extend(extended, header, size)
                continue
            name = header[:100].partition(b"\0")[0]
            if header[345] and header[257:263] == b"ustar\0":
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            problem = None
            if extended or kind not in _FILE:
                name, size, problem = self._amend(extended, header, name, size)
                extended = {}
            self._size, self._unread = size, size + 511 & -512
            if self.size > self._limits.member_bytes:
                problem = self._limits.refusal("member_bytes", f"it has {self.size:,} bytes")
            text = _text(name)
            # GNU tar writes a file that it is given twice as a link to itself.
            again = isinstance(problem, Link) and problem.target == posixpath.normpath(text)
            if kind not in _NO_MEMBER and name[-1:] != b"/" and not again:
                yield [(text, start, None, problem)]
            self._sparse = None
            self._skip_unread()
            start = self._base + self._at

    @property
    def size(self) -> int:
        return max(self._size, self._sparse[1]) if self._sparse else self._size

    def payload(self) -> bytes:
        if self._size >= _WORTH_A_READ and not (self._is_slow or self._sparse) and self._file:
            # A copy out of the buffer would hold the GIL.
            data = self._file.read_at(self._base + self._at, self._size)
            if len(data) == self._size:
                return data
        self._unread -= self._size
        if self._sparse:
            return _with_holes(self._sparse[0] + self._take(self._size) + 3 * _ZEROS)
        return self._take(self._size)

    def _plain_members(self) -> list[Member]:
        largest = self._limits.member_bytes
        members, self._at, size = plain_members(self._buffer, self._at, self._base, largest)
        self._size, self._unread = size, size + 511 & -512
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
        if count > 0 and self._file:
            self._file.skip(count)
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
        self._is_slow = time.perf_counter() - start > _SLOW_SECONDS
        if self._is_slow:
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
        if not is_header(start) and (inner := decompress(self._buffer, self._stream, self._limits)):
            self._stream, self._file, self._buffer, self.compressed = inner, None, b"", True
            start = self._peek(512)
        if not start:
            raise BadData("the shard is empty (0 bytes)")
        if start != _ZEROS and not is_header(start):
            refuse_lfs_pointer(start)
            if start.startswith(b"PAR1"):
                raise BadData("it is a Parquet file; read it with ss.parquet")
            raise BadData(f"it is no tar, or cut or damaged at its start: it begins {start[:40]!r}")

    def _checked_size(self, header: bytes) -> int:
        with contextlib.suppress(ValueError):
            stated = int(header[124:136].rstrip(b"\0"), 8)
            if adler32(header) & 65535 == adler_of(header[148:156]) and stated >= 0:
                return stated
        size = number(header[124:136])
        if size is None or not is_header(header):
            raise MalformedData(
                f"the tar header at byte {self._base + self._at - 512:,} is damaged"
            )
        return size

    def _extend(self, extended: dict[bytes, bytes], header: bytes, size: int) -> None:
        if size > self._limits.header_bytes:
            raise BadData(self._limits.refusal("header_bytes", f"a header has {size:,} bytes"))
        kind, padded = header[156], self._take(size + 511 & -512)
        if kind in b"LK":
            name = padded[:size].partition(b"\0")[0]
            extended[b"path" if kind == ord("L") else b"linkpath"] = name
        elif kind in b"xX":
            extended.update(pax_records(padded[:size]))
            if b"sparse size" in extended:
                extended[b"sparse headers"] = header + padded

    def _amend(
        self, extended: dict[bytes, bytes], header: bytes, name: bytes, size: int
    ) -> tuple[bytes, int, str | None]:
        kind = header[156]
        name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or name
        if stated := extended.get(b"size"):
            size = pax_size(stated)
        problem: str | None = None
        if kind in (_HARD_LINK, _SYMBOLIC_LINK):
            target = extended.get(b"linkpath") or header[157:257].partition(b"\0")[0]
            problem = link_of(_text(name), _text(target), kind == _SYMBOLIC_LINK)
        elif kind == _CONTINUED:
            problem = "it continues a file of another volume"
        elif kind == _SPARSE:
            blocks, more = [header], header[482]
            while more:
                blocks.append(self._take(512))
                more = blocks[-1][504]
                if 512 * len(blocks) > self._limits.header_bytes:
                    raise BadData(self._limits.refusal("header_bytes", "a header has more bytes"))
            self._sparse = b"".join(blocks), number(header[483:495]) or 0
        elif b"sparse size" in extended and kind in _FILE:
            self._sparse = extended[b"sparse headers"] + header, pax_size(extended[b"sparse size"])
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
        if 1024 <= gap <= _LONGEST_GAP:
            if is_header(block):
                return True
            if _is_trailer(rest := self._peek(_LONGEST_PADDING)):
                self.trailing_bytes = len(rest)
                return False
        raise MalformedData(
            f"the shard is damaged or incomplete: it goes on after the zeros at byte {marker:,}"
        )


def _is_trailer(rest: bytes) -> bool:
    """Anything may follow the end marker. After a hole there would be headers, or a marker."""
    blocks = (rest[at : at + 512] for at in range(0, len(rest), 512))
    return len(rest) < _LONGEST_PADDING and not any(
        block == _ZEROS or is_header(block) for block in blocks
    )


def _text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def _with_holes(member: bytes) -> bytes:
    """The content of a sparse member, given with its headers. GNU has four formats for it."""
    try:
        with tarfile.open(fileobj=io.BytesIO(member), mode="r:") as archive:
            file = archive.extractfile(next(iter(archive)))
            assert file is not None
            return file.read()
    except (tarfile.TarError, ValueError, IndexError) as error:
        raise MalformedData(f"a sparse member is damaged ({error})") from None
