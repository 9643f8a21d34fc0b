"""The quick way through a tar's usual members. `_plain_members.c` does the same without the GIL."""

import functools
import re
import struct
from typing import TypeAlias
from zlib import adler32

# Its name, where its headers start, its bytes if they are at hand, and why it has none to give.
Member: TypeAlias = tuple[str, int, bytes | None, str | None]

_FIELDS = struct.Struct("100s24x11sB12x8sB188xB").unpack_from
_TIME_RECORD = re.compile(rb"(\d\d) mtime=[\d.]+\n")
_PLAIN_FILE, _PAX = b"0x"


def in_python(buffer: bytes, at: int, base: int, largest: int) -> tuple[list[Member], int, int]:
    """The files that begin in the buffer, up to one whose header is unusual in any way.

    Also gives the place to go on from. If the buffer ends within the last file, that is where its
    bytes begin, and the third result is their number. `base` is the buffer's offset in the tar.
    """
    members: list[Member] = []
    start, last = at, len(buffer)
    try:
        while at + 512 <= last:
            header = buffer[at : (at := at + 512)]
            name, digits, twelfth_digit, checksum, kind, has_prefix = _FIELDS(header)
            size = int(digits, 8)
            if adler32(header) & 65535 != adler_of(checksum) or twelfth_digit or has_prefix:
                break
            end = at + (size + 511 & -512)
            if kind == _PLAIN_FILE and 0 <= size <= largest:
                name = name.partition(b"\0")[0].decode()
                if name[-1] == "/":
                    break
                if end > last:
                    return [*members, (name, base + start, None, None)], at, size
                members.append((name, base + start, buffer[at : at + size], None))
                start = end
            elif kind != _PAX or not _is_only_a_time(buffer, at, size):
                break
            at = end
    except (ValueError, IndexError):
        pass
    return members, start, 0


@functools.lru_cache(1 << 14)
def adler_of(checksum: bytes) -> int:
    """Adler-32's low half is 1 + the sum of the bytes, and far quicker than sum()."""
    return int(checksum[:6], 8) - 256 + sum(checksum) + 1


def _is_only_a_time(buffer: bytes, at: int, size: int) -> bool:
    """webdataset's writer puts such a PAX header before every member."""
    match = _TIME_RECORD.fullmatch(buffer, at, at + size)
    return match is not None and int(match[1]) == size


try:
    from ._plain_members import plain_members as plain_members
except ImportError:
    plain_members = in_python
