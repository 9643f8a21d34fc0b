"""What a video's container says and torchcodec does not: whether it is whole, and its aspect.

FFmpeg takes the end of the data for the end of the video, so a cut file would pass for a short one.
"""

import struct
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from ...core.errors import BadData
from ...io.text import refuse_lfs_pointer

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide")
_BOXES_TO_A_CODEC = (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd")
_BEFORE_A_CODECS_BOXES = 8 + 8 + 78  # the head of `stsd`, and of its first entry for a video
_EBML, _SEGMENT, _CLUSTER = 0x1A45DFA3, 0x18538067, 0x1F43B675
_TRACKS, _TRACK, _VIDEO = 0x1654AE6B, 0xAE, 0xE0
_PIXEL_WIDTH, _PIXEL_HEIGHT, _DISPLAY_WIDTH, _DISPLAY_HEIGHT = 0xB0, 0xBA, 0x54B0, 0x54BA
_UNKNOWN_AVI_SIZE = 0xFFFFFFFF  # of a file that was written to a pipe


class _Element(NamedTuple):
    name: Any
    start: int  # of its content
    end: int


def is_video(data: Any) -> bool:
    return isinstance(data, bytes) and _reader_of(data) is not None


def format_of(data: bytes) -> str | None:
    """The extension of a video."""
    kinds: dict[Any, str] = {_mp4: "mp4", _matroska: "mkv", _avi: "avi"}
    kind = kinds.get(_reader_of(data))
    return "webm" if kind == "mkv" and b"webm" in data[:64] else kind


def examine(data: Any, what: str = "video") -> Fraction | None:
    """Refuses what is no whole video. Gives a pixel's width over its height, if that is stated."""
    # FFmpeg would follow a playlist to other files and hosts.
    if not isinstance(data, bytes) or (read := _reader_of(data)) is None:
        refuse_lfs_pointer(data)
        start = data[:40] if isinstance(data, bytes) else type(data).__name__
        raise BadData(f"it is no MP4, MOV, Matroska, WebM or AVI file: {start!r}")
    try:
        return read(data)
    except (struct.error, IndexError, EOFError):
        raise cut_short(data, what) from None


def _reader_of(data: bytes) -> Callable[[bytes], Fraction | None] | None:
    if data[4:8] in _FIRST_BOXES:
        return _mp4
    if data.startswith(_EBML.to_bytes(4)):
        return _matroska
    return _avi if data.startswith(b"RIFF") and data[8:12] == b"AVI " else None


def _mp4(data: bytes) -> Fraction | None:
    boxes = list(_boxes(data, 0, len(data)))
    names, last = {box.name for box in boxes}, boxes[-1]
    # Cameras append bytes of their own, which look like a box of any name and size.
    is_ragged = last.end > len(data) and last.name in (b"moov", b"mdat")
    if b"moof" in names:  # in fragments, each a `moof` and then its `mdat`
        is_ragged = last.end != len(data) or last.name == b"moof"
    if is_ragged or not {b"moov", b"mdat"} <= names:
        raise EOFError
    for name in _BOXES_TO_A_CODEC:
        head = _BEFORE_A_CODECS_BOXES * (name == b"stsd")
        found = (box for box in boxes if box.name == name)
        boxes = [inner for box in found for inner in _boxes(data, box.start + head, box.end)]
    sides = (struct.unpack_from(">II", data, box.start) for box in boxes if box.name == b"pasp")
    return _ratio(*next(sides, (0, 0)))


def _boxes(data: bytes, at: int, end: int) -> Iterator[_Element]:
    while at + 8 <= min(end, len(data)):
        (size, name), start = struct.unpack_from(">I4s", data, at), at + 8
        if size == 1:
            (size,), start = struct.unpack_from(">Q", data, start), start + 8
        at = max(start, at + size) if size else end
        yield _Element(name, start, at)


def _matroska(data: bytes) -> Fraction | None:
    at, end, sides = 0, len(data), dict[int, int]()
    while at < end:
        name, start = _variable_number(data, at)
        size, content = _variable_number(data, start)
        marker = 1 << 7 * (content - start)
        size = 0 if size == 2 * marker - 1 else size - marker  # a live stream states none
        if content + size > len(data):
            raise EOFError
        if name == _SEGMENT and size:
            end = content + size
        elif name in (_PIXEL_WIDTH, _PIXEL_HEIGHT, _DISPLAY_WIDTH, _DISPLAY_HEIGHT):
            sides.setdefault(name, int.from_bytes(data[content : content + min(size, 8)]))
        at = content if name in (_SEGMENT, _CLUSTER, _TRACKS, _TRACK, _VIDEO) else content + size
    return _ratio(
        sides.get(_DISPLAY_WIDTH, 0) * sides.get(_PIXEL_HEIGHT, 0),
        sides.get(_DISPLAY_HEIGHT, 0) * sides.get(_PIXEL_WIDTH, 0),
    )


def _variable_number(data: bytes, at: int) -> tuple[int, int]:
    """It and its end. The first set bit tells its length."""
    if not data[at]:
        raise _hole(at)
    end = at + 9 - data[at].bit_length()
    return int.from_bytes(data[at:end]), end


def _avi(data: bytes) -> Fraction | None:
    at, end, aspect = 0, 0, None
    while at < end or data.startswith(b"RIFF", at):  # a large file has several such parts
        (name, size), start = struct.unpack_from("<4sI", data, at), at + 8
        is_list = name in (b"RIFF", b"LIST")
        size = len(data) - start if is_list and size == _UNKNOWN_AVI_SIZE else size
        if start + size > len(data):
            raise EOFError
        if name == bytes(4):
            raise _hole(at)
        if name == b"RIFF":
            end = start + size
        elif name == b"vprp" and size >= 32:
            high, wide, width, height = struct.unpack_from("<HHII", data, start + 20)
            aspect = _ratio(wide * height, high * width)
        at = start + (4 if is_list else size + size % 2)
    return aspect


def _ratio(width: int, height: int) -> Fraction | None:
    return Fraction(width, height) if width and height else None


def cut_short(data: bytes, what: str) -> BadData:
    return BadData(f"the {what} is cut short: it ends too early, at byte {len(data):,}")


def _hole(at: int) -> BadData:
    return BadData(f"the video is damaged or incomplete: it has zeros at byte {at:,}")
