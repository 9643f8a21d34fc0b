"""JPEG through libjpeg-turbo."""

import re
import struct
import threading
from typing import NamedTuple

import numpy as np
import simplejpeg

from ..errors import BadData
from .geometry import EXIF_TURNS, UPRIGHT, Turn
from .resize import Pixels

ORIENTATION_TAG = 0x0112
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
_LARGEST_REUSED = 32 << 20
_local = threading.local()


class Header(NamedTuple):
    height: int
    width: int
    turn: Turn


def read_header(data: bytes, exif: bool) -> Header | None:
    """None for all that is better left to Pillow."""
    if not data.startswith(b"\xff\xd8"):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    if colours in ("CMYK", "YCCK"):
        return None
    return Header(height, width, _turn(data) if exif else UPRIGHT)


def decode(data: bytes, header: Header, shrink: int = 1) -> Pixels | None:
    """H x W x 4 pixels, which the thread's next call overwrites. None if Pillow should try."""
    height, width = -(-header.height // shrink), -(-header.width // shrink)
    buffer = getattr(_local, "buffer", None)
    if buffer is None or buffer.size < height * width * 4:
        buffer = np.empty(height * width * 4, np.uint8)
        if buffer.size <= _LARGEST_REUSED:
            _local.buffer = buffer
    # For a tiny picture several scales give one size, so no size is asked for at full scale.
    least = (height, width) if shrink > 1 else (0, 0)
    try:
        pixels: Pixels = simplejpeg.decode_jpeg(
            data, "RGBX", min_height=least[0], min_width=least[1], buffer=buffer
        )
    except ValueError as error:
        # Pillow would fill the rest with grey, and say nothing.
        if "premature end of data segment" in str(error):
            raise BadData("the JPEG's data ends before its picture does") from None
        return None
    return pixels


def _turn(data: bytes) -> Turn:
    at, from_xmp = 2, 1
    while at + 4 <= len(data) and data[at] == 0xFF and (marker := data[at + 1]) != 0xDA:
        if marker == 0xFF:
            at += 1
            continue
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == 0xE1:
            if data.startswith(b"Exif\0\0", at + 4):
                if orientation := _exif_orientation(data[at + 10 : end]):
                    return EXIF_TURNS.get(orientation, UPRIGHT)
            elif match := _XMP_ORIENTATION.search(data, at, end):
                from_xmp = int(match[1])
        at = end
    return EXIF_TURNS.get(from_xmp, UPRIGHT)


def _exif_orientation(tiff: bytes) -> int:
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (count,) = struct.unpack_from(f"{order}H", tiff, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, entry)
            if tag == ORIENTATION_TAG:
                return int(struct.unpack_from(order + "HI"[kind == 4], tiff, entry + 8)[0])
    except struct.error:
        pass
    return 0
