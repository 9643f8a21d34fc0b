"""The fields of tar headers."""

import posixpath
from collections.abc import Iterator

from ...core.errors import BadData

_PAX_KEYS = (b"path", b"linkpath", b"size", b"GNU.sparse.name")
_PAX_SPARSE_SIZES = (b"GNU.sparse.size", b"GNU.sparse.realsize")


class Link(str):
    """Why a link has no bytes of its own. `target` is the member that has them."""

    target: str
    is_symbolic: bool


def link_of(name: str, target: str, is_symbolic: bool) -> Link:
    kind, option = ("symbolic", "dereference") if is_symbolic else ("hard", "hard-dereference")
    link = Link(f"it is a {kind} link; make the shard with tar --{option}")
    folder = posixpath.dirname(name) if is_symbolic else ""
    link.target, link.is_symbolic = posixpath.normpath(posixpath.join(folder, target)), is_symbolic
    return link


def number(field: bytes) -> int | None:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip() or b"0"
    return None if digits.strip(b"01234567") else int(digits, 8)


def is_header(block: bytes) -> bool:
    if len(block) < 512:
        return False
    stated, rest = number(block[148:156]), block[:148] + block[156:]
    unsigned = sum(rest) + 256
    # Some old tars add signed bytes.
    return stated == unsigned or stated == unsigned - 256 * sum(byte > 127 for byte in rest)


def pax_records(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Those that bear on a member's name or bytes."""
    at = 0
    while at < len(data) and data[at]:
        digits = data[at : at + 64].partition(b" ")[0]
        end = at + int(digits) if digits.isdigit() else at
        key, equals, value = data[at + len(digits) + 1 : end].partition(b"=")
        if not equals or end > len(data) or not value.endswith(b"\n"):
            raise BadData("a PAX header is damaged")
        if key in _PAX_KEYS:
            yield key, value[:-1]
        elif key in _PAX_SPARSE_SIZES:
            yield b"sparse size", value[:-1]
        at = end


def pax_size(stated: bytes) -> int:
    digits = stated.lstrip(b"0")
    if not stated.isdigit() or len(digits) > 19:
        raise BadData(f"a PAX header is damaged: it gives the size {stated[:40]!r}")
    return int(digits or b"0")
