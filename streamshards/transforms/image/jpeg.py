"""JPEG through libjpeg-turbo."""

import bisect
import functools
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import simplejpeg
from PIL import ExifTags, Image

from .geometry import EXIF_ORIENTATIONS, UPRIGHT, CropPlan, Orientation
from .jpeg_damage import refuse_certain_damage
from .resize import Pixels

_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
# What libjpeg writes when it is given no metadata: JFIF, tables, a grey or colour frame, tables.
_BARE_HEADER = re.compile(
    rb"\xff\xd8(?:\xff\xe0\x00\x10.{14})?(?:\xff\xdb\x00\x43.{65}|\xff\xdb\x00\x84.{130})+"
    rb"\xff([\xc0\xc2]\x00[\x0b\x11]\x08....(?:\x01.{3}|\x03.{9}))\xff\xc4",
    re.DOTALL,
)
_FRAMES = {0xC0, 0xC1, 0xC2, 0xC9, 0xCA}
_PROGRESSIVE_FRAME, _TABLES, _END = 0xC2, 0xDB, b"\xff\xd9"
# A scan that adds only the lowest bit of the first component's AC coefficients.
_LOWEST_BIT_SCAN = re.compile(rb"\xff\xda\x00\x08\x01\x01.[\x01-\x3f].\x10", re.DOTALL)
_COARSEST_STEP = 8  # among the lowest frequencies, as at quality 70

# How many times the wanted pixels a side must have for each shortcut. The first of a pair keeps
# 50 dB against a full decode, and the second, for `fast`, 35 dB.
_TO_SHRINK = (5.5, 14, 44), (2.25, 4.5, 11)  # to 1/2, 1/4 and 1/8
_TO_REPEAT_CHROMA = 3.5, 1.5
_TO_DROP_A_BIT = float("inf"), 2.25
SHORTEST_SIDE = 64  # of a crop that takes any


class Header(NamedTuple):
    height: int
    width: int
    turn: Orientation
    progressive: bool
    coarseness: int = 1  # how many pixels of a row or column share a value once it is shrunk


class Decoding(NamedTuple):
    """The size of a decoded picture, and what is left out to reach it sooner."""

    shape: tuple[int, int]
    shrink: int = 1
    repeats_chroma: bool = False  # and does not interpolate it
    drops_a_bit: bool = False
    stops_early: bool = False  # the kernel does not read what lies below the crop


def read_header(data: bytes, exif: bool) -> Header | None:
    """None for all that is better left to Pillow."""
    if bare := _BARE_HEADER.match(data):
        return _of_frame(bare[1])
    if not data.startswith(b"\xff\xd8"):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    if colours in ("CMYK", "YCCK"):
        return None
    turn, frame = _turn_and_frame(data)
    turn = turn if exif else UPRIGHT
    return Header(height, width, turn, frame[:1] == bytes([_PROGRESSIVE_FRAME]), _coarseness(frame))


def spare_of(cut: CropPlan | None) -> float:
    """How many times the wanted pixels the cut has along a side. 0 if it takes no shortcut."""
    if cut is None or min(cut.rows.region[1], cut.columns.region[1]) < SHORTEST_SIDE:
        return 0
    return min(axis.region[1] / axis.resized for axis in cut)


def decoding_for(header: Header, spare: float, fast: bool) -> Decoding:
    room = spare / header.coarseness
    shrink = 1 << bisect.bisect(_TO_SHRINK[fast], room)
    return Decoding(
        (-(-header.height // shrink), -(-header.width // shrink)),
        shrink,
        shrink == 1 and room >= _TO_REPEAT_CHROMA[fast],
        header.progressive and spare >= _TO_DROP_A_BIT[fast],
        fast,
    )


def pixels_held(header: Header, decoding: Decoding) -> int:
    """While it is decoded, which for a progressive one are all."""
    height, width = header[:2] if header.progressive else decoding.shape
    return height * width


def decode(data: bytes, decoding: Decoding, buffer: Pixels) -> Pixels | None:
    """H x W x 4 pixels at the start of `buffer`. None if Pillow should try."""
    shape, shrink, repeats_chroma, drops_a_bit, _ = decoding
    # For a tiny picture several scales give one size, so no size is asked for at full scale.
    height, width = shape if shrink > 1 else (0, 0)
    if drops_a_bit:
        data = without_the_lowest_bit(data)
    try:
        pixels: Pixels = simplejpeg.decode_jpeg(
            data, "RGBX", False, repeats_chroma, height, width, 1, buffer
        )
    except ValueError as error:
        refuse_certain_damage(str(error))
        return None
    return pixels


@functools.lru_cache(4096)
def _of_frame(frame: bytes) -> Header | None:
    marker, height, width = struct.unpack_from(">B3xHH", frame)
    header = Header(height, width, UPRIGHT, marker == _PROGRESSIVE_FRAME, _coarseness(frame))
    return header if height * width else None


def _coarseness(frame: bytes) -> int:
    """libjpeg shrinks a plane less than the picture only if it is coarser along both axes."""
    factors = [(each >> 4 or 1, each & 15 or 1) for each in frame[10::3]] or [(1, 1)]
    across, down = map(max, zip(*factors))
    steps = [(-(-across // own_across), -(-down // own_down)) for own_across, own_down in factors]
    return int(max(max(step) // (1 if step[0] % 2 or step[1] % 2 else 2) for step in steps))


def without_the_lowest_bit(data: bytes) -> bytes:
    """The last scan takes over a quarter of the time. Shrinking hides it, if its steps are fine."""
    tables = (data[at + 4 : at + 11] for marker, at, _ in _segments(data) if marker == _TABLES)
    luma = next(tables, b"")
    if luma[:1] != b"\0" or max(luma) > _COARSEST_STEP or not data.endswith(_END):
        return data
    scan = data.rfind(b"\xff\xda")
    return b"".join((memoryview(data)[:scan], _END)) if _LOWEST_BIT_SCAN.match(data, scan) else data


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each segment before the first scan."""
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF and (marker := data[at + 1]) != 0xDA:
        end = at + 1 if marker == 0xFF else at + 2 + (data[at + 2] << 8 | data[at + 3])
        yield marker, at, end
        at = end


def _turn_and_frame(data: bytes) -> tuple[Orientation, bytes]:
    from_exif, from_xmp, frame = 0, 1, b""
    for marker, at, end in _segments(data):
        if marker in _FRAMES:
            frame = data[at + 1 : end]
        elif marker == 0xE1:
            if data.startswith(b"Exif\0\0", at + 4):
                from_exif = from_exif or _exif_orientation(data[at + 4 : end])
            elif match := _XMP_ORIENTATION.search(data, at, end):
                from_xmp = int(match[1])
    return EXIF_ORIENTATIONS.get(from_exif or from_xmp, UPRIGHT), frame


def _exif_orientation(segment: bytes) -> int:
    exif = Image.Exif()
    try:
        exif.load(segment)
        return int(exif.get(ExifTags.Base.Orientation, 0))
    except Exception:  # odd metadata is no reason to refuse a picture
        return 0
