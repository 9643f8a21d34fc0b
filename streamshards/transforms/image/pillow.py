"""Every other picture, through Pillow and an allow-list of its formats."""

import io
from typing import Any

import numpy as np
from PIL import (  # noqa: F401 - importing a plugin registers its format
    AvifImagePlugin,
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    Image,
    ImageFile,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from ...core.errors import BadData
from ...core.limits import Limits
from .geometry import EXIF_ORIENTATIONS, UPRIGHT, Orientation

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")


class _EndRaises(io.BytesIO):
    """Keeps a cut picture an error in programs that set `LOAD_TRUNCATED_IMAGES`."""

    armed = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.armed and size and not data:
            raise BadData("the picture is truncated")
        return data


def format_of(data: bytes) -> str | None:
    for name in FORMATS:
        accepts = Image.OPEN[name][1]
        if accepts and accepts(data[:16]) is True:
            return name
    return None


def open_header(data: bytes, file: io.BytesIO | None = None) -> Any:
    name = format_of(data)
    if name is None:
        raise BadData(f"it is not a {', '.join(FORMATS)} picture: it begins {data[:24]!r}")
    # Not Image.open, whose pixel limit is a global that the user's limits could not lift.
    return Image.OPEN[name][0](file or io.BytesIO(data), "")


def check_pixels(height: int, width: int, limits: Limits) -> None:
    if height * width > limits.pixels:
        raise BadData(limits.refusal("pixels", f"the picture has {width} x {height} pixels"))


def decode(
    data: bytes, exif: bool, background: tuple[int, int, int] | None, limits: Limits
) -> tuple[Image.Image, Orientation]:
    """The first frame as RGB, as it is stored."""
    file = _EndRaises(data)
    image = open_header(data, file)
    check_pixels(image.height, image.width, limits)
    file.armed = ImageFile.LOAD_TRUNCATED_IMAGES
    image.load()
    turn = _turn(image) if exif else UPRIGHT
    if (exif or background) and image.mode[0] in "IF":
        image = _to_eight_bits(image)
    if background and image.has_transparency_data:
        canvas = Image.new("RGBA", image.size, background)
        image = Image.alpha_composite(canvas, image.convert("RGBA"))
    return image.convert("RGB"), turn


def _turn(image: Image.Image) -> Orientation:
    try:
        return EXIF_ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1), UPRIGHT)
    except Exception:  # odd metadata is no reason to refuse a picture
        return UPRIGHT


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips, which turns most such pictures white."""
    values = np.nan_to_num(np.asarray(image))
    if image.mode == "F":
        scaled = values * 255 if values.max() <= 1 else values
    else:
        scaled = values / 257 if image.mode != "I" or values.max() > 255 else values
    grey = Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))
    if isinstance(clear := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(values != clear).convert("L"))
    return grey
