"""The allow-list of picture formats, and the opening of a picture of one of them."""

import importlib
import itertools
import struct
import zlib
from collections.abc import Iterator
from typing import Any

from PIL import (  # noqa: F401 - importing a plugin registers its format
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from ...core.errors import BadData
from ...io.text import refuse_lfs_pointer

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
# The package, its module and its class.
_PLUGINS = {
    "HEIC": ("pillow-heif", "pillow_heif", "HeifImageFile"),
    "JPEG XL": ("pillow-jxl-plugin", "pillow_jxl.JpegXLImagePlugin", "JXLImageFile"),
}
_HEIC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx"}
_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n")
_PNG_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
_XMP, _XMP_KEPT = b"XML:com.adobe.xmp\0", 1 << 18


def format_of(data: bytes) -> str | None:
    if data[4:8] == b"ftyp":  # Pillow's AVIF reader would take some of these, and fail
        brands = {data[at : at + 4] for at in range(8, min(int.from_bytes(data[:4]), 64), 4)}
        if brands & _HEIC_BRANDS and b"avif" not in brands:
            return "HEIC"
    for name in FORMATS:
        accepts = Image.OPEN[name][1]
        if accepts and accepts(data[:16]) is True:
            return name
    return "JPEG XL" if data.startswith(_JPEG_XL) else None


def opener_of(data: bytes) -> Any:
    """Not Image.open, whose pixel limit is a global that the user's limits could not lift."""
    name = format_of(data)
    if name is None:
        refuse_lfs_pointer(data)
        raise BadData(f"it is not a {', '.join(FORMATS)} picture: it begins {data[:24]!r}")
    if name in FORMATS:
        return Image.OPEN[name][0]
    package, module, opener = _PLUGINS[name]
    try:
        return getattr(importlib.import_module(module), opener)
    except ImportError:
        raise BadData(f"it is a {name} picture; to read those, pip install {package}") from None


def has_too_much_metadata(error: Exception) -> bool:
    """Pillow's limits on a PNG's text are globals too."""
    return isinstance(error, ValueError) and "MAX_TEXT" in str(error)


def without_metadata(png: bytes) -> bytes:
    """Keeps the EXIF chunk and the start of the XMP, where the orientation is."""
    kept, xmp = [png[:8]], None
    for kind, chunk in _chunks(png):
        if kind not in _PNG_METADATA:
            kept.append(bytes(chunk))
        elif kind == b"iTXt" and chunk[8 : 8 + len(_XMP)] == _XMP and xmp is None:
            xmp = kind + _XMP + bytes(4) + _start_of_xmp(bytes(chunk[8 + len(_XMP) : -4]))
            kept.append((len(xmp) - 4).to_bytes(4) + xmp + zlib.crc32(xmp).to_bytes(4))
    return b"".join(kept)


def without_pixels(png: bytes) -> bytes:
    """So that the metadata that follows them is a part of the header."""
    chunks = itertools.takewhile(lambda each: each[0] != b"IEND", _chunks(png))
    kept = (chunk for kind, chunk in chunks if kind in (b"IHDR", b"eXIf", *_PNG_METADATA))
    return b"".join([png[:8], *kept, bytes(4), b"IDAT"])


def _chunks(png: bytes) -> Iterator[tuple[bytes, memoryview]]:
    at = 8
    while at + 8 <= len(png):
        size, kind = struct.unpack_from(">I4s", png, at)
        yield kind, memoryview(png)[at : at + size + 12]
        at += size + 12


def _start_of_xmp(content: bytes) -> bytes:
    is_packed, text = content[0], content[2:].split(b"\0", 2)[-1]
    text = zlib.decompressobj().decompress(text, _XMP_KEPT) if is_packed else text[:_XMP_KEPT]
    return text.decode(errors="ignore").encode()
