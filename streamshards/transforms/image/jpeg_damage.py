"""Tells a damaged JPEG from an untidy one, by what libjpeg says of it."""

import itertools
import logging
import re

import simplejpeg

from ...contracts.item import Item
from ...core.errors import BadData
from ...core.masking import mask, printable

log = logging.getLogger("streamshards.pictures")
ENDS_EARLY = "the JPEG's data ends before its picture does"
_SAYS_IT_ENDS_EARLY = re.compile("premature end of data segment|marker 0xd9 instead of RST")
_SAYS_IT_IS_DAMAGED = re.compile(r"bad (Huffman|arithmetic) code|found marker \w+ instead of RST\d")
_SAYS_BYTES_ARE_LEFT = re.compile(r"(\d+) extraneous bytes before marker")
_END = b"\xff\xd9"
_SLACK = 8  # so many bytes may be the end of a whole scan, and not a hole or a leftover
_FILLER = bytes(range(1, 255))
_MOST_WARNINGS = 100
_warnings = itertools.count(1)


def complaint_about(data: bytes, mode: str) -> str | None:
    """libjpeg's first warning or error, here at the smallest scale. Raises for certain damage."""
    try:
        simplejpeg.decode_jpeg(
            data, "CMYK" if mode == "CMYK" else "GRAY", min_height=1, min_width=1
        )
    except (ValueError, KeyError) as error:
        refuse_certain_damage(str(error))
        return str(error)
    return None


def refuse_certain_damage(complaint: str) -> None:
    if _SAYS_IT_ENDS_EARLY.search(complaint):
        raise BadData(ENDS_EARLY) from None
    if damage := _SAYS_IT_IS_DAMAGED.search(complaint):
        raise BadData(f"the JPEG's data is damaged: {damage[0]}") from None


def with_another_tail(data: bytes, first_scan: int) -> bytes:
    """Other bytes after the last scan and in place of its zeros. A whole picture ignores them."""
    end = data.find(_END, first_scan)
    scans = (data if end < 0 else data[:end]).rstrip(b"\xff")
    return scans[: len(scans.rstrip(b"\0")) + _SLACK] + _FILLER + _END


def warn_of_leftovers(data: bytes, complaint: str, item: Item) -> None:
    """Damage mostly shows as data left after the picture, but some writers leave such data too."""
    left = _SAYS_BYTES_ARE_LEFT.search(complaint)
    if not left or int(left[1]) <= _SLACK or _is_only_untidy(data, complaint):
        return
    if (number := next(_warnings)) <= _MOST_WARNINGS:
        log.warning(
            "%s: %s bytes of the JPEG's data were left over, so its picture may be garbled%s",
            printable(f"{mask(item.url)}, sample {item.key!r}"),
            left[1],
            " (further ones are not named)" if number == _MOST_WARNINGS else "",
        )


def _is_only_untidy(data: bytes, complaint: str) -> bool:
    """Whether the bytes are zeros that pad the last scan, or lie before the first."""
    try:
        simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return True
    return complaint.endswith("0xd9") and bytes(_SLACK) + _END in data
