"""Every other picture, through Pillow."""

import io
from collections.abc import Generator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from ...contracts.item import Item
from ...core.errors import BadData
from ...core.limits import Limits
from . import jpeg_damage
from .formats import has_too_much_metadata, opener_of, without_metadata
from .geometry import EXIF_ORIENTATIONS, UPRIGHT, Orientation
from .resize import Pixels

_BAND_PIXELS = 1 << 22


class _EndRaises(io.BytesIO):
    """Keeps a cut picture an error in programs that set `LOAD_TRUNCATED_IMAGES`."""

    armed = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.armed and size and not data:
            raise BadData("the picture is truncated")
        return data


def open_header(data: bytes) -> Any:
    opener = opener_of(data)
    try:
        return opener(_EndRaises(data), "")
    except ValueError as error:
        if not has_too_much_metadata(error):
            raise
    return opener(_EndRaises(without_metadata(data)), "")


def check_pixels(height: int, width: int, limits: Limits) -> None:
    # A far longer side makes Pillow raise a MemoryError, which would pass for this machine's.
    if height * width > limits.pixels or max(height, width) > limits.side_pixels:
        limit = "pixels" if height * width > limits.pixels else "side_pixels"
        raise BadData(limits.refusal(limit, f"the picture has {width} x {height} pixels"))


def load(image: Any, data: bytes, item: Item) -> Any:
    """The first frame of what `open_header` gave, as it is stored."""
    scan = image.fp.tell()  # of a JPEG, which is opened up to there
    try:
        _load(image)
    except ValueError as error:
        if not has_too_much_metadata(error):  # it may also come after the pixels
            raise
        image.close()
        return _load(open_header(without_metadata(data)))
    is_jpeg = image.format in ("JPEG", "MPO")
    if is_jpeg and (complaint := jpeg_damage.complaint_about(data, image.mode)) is not None:
        # Pillow fills in what is missing and says nothing, but it would take other bytes instead.
        other = _load(open_header(jpeg_damage.with_another_tail(data, scan)))
        if any(image.crop(box).tobytes() != other.crop(box).tobytes() for box in _bands(image)):
            raise BadData(jpeg_damage.ENDS_EARLY)
        jpeg_damage.warn_of_leftovers(data, complaint, item)
    return image


def turn_of(image: Image.Image) -> Orientation:
    try:
        exif = Image.Image.getexif(image)  # a PNG's own method would decode it
        return EXIF_ORIENTATIONS.get(exif.get(ExifTags.Base.Orientation, 1), UPRIGHT)
    except Exception:  # odd metadata is no reason to refuse a picture
        return UPRIGHT


def rgbx_bands(
    image: Image.Image, rescale: bool, background: tuple[int, int, int] | None
) -> Generator[Pixels, None, None]:
    """Its rows as h x W x 4 pixels. Each conversion makes a copy, so a large one goes in bands."""
    boxes = _bands(image)
    rescale = rescale and image.mode[0] in "IF"
    peak = max(_values(image.crop(box)).max() for box in boxes) if rescale else 0
    for box in boxes:
        band = image.crop(box) if len(boxes) > 1 else image
        if rescale:
            band = _to_eight_bits(band, peak)
        if background and band.has_transparency_data:
            canvas = Image.new("RGBA", band.size, background)
            band = Image.alpha_composite(canvas, band.convert("RGBA"))
        yield np.array((band if band.mode == "RGB" else band.convert("RGB")).convert("RGBX"))


def picture_of(planes: Pixels) -> Image.Image:
    """Unlike `Image.merge`, this way does both its copies without the GIL."""
    image = Image.new("RGB", planes.shape[:0:-1], None)
    image.frombytes(np.ascontiguousarray(planes.transpose(1, 0, 2)).data, "raw", "RGB;L")
    return image


def planes_of(image: Image.Image) -> Pixels:
    """3 x H x W. Pillow picks out a band twice as fast as NumPy transposes."""
    image = image if image.mode == "RGB" else image.convert("RGB")
    data = bytearray().join(image.tobytes("raw", band) for band in "RGB")
    return np.frombuffer(data, np.uint8).reshape(3, image.height, image.width)


def _load(image: Any) -> Any:
    if isinstance(image.fp, _EndRaises):
        image.fp.armed = ImageFile.LOAD_TRUNCATED_IMAGES
    image.load()
    return image


def _bands(image: Image.Image) -> list[tuple[int, int, int, int]]:
    width, height = image.size
    rows = max(1, _BAND_PIXELS // width)
    return [(0, top, width, min(top + rows, height)) for top in range(0, height, rows)]


def _values(image: Image.Image) -> Any:
    return np.nan_to_num(np.asarray(image))


def _to_eight_bits(image: Image.Image, peak: float) -> Image.Image:
    """Pillow's own conversion clips, which turns most such pictures white."""
    values = _values(image)
    if image.mode == "F":
        scaled = values * 255 if peak <= 1 else values
    else:
        scaled = values / 257 if image.mode != "I" or peak > 255 else values
    grey = Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))
    if isinstance(clear := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(values != clear).convert("L"))
    return grey
