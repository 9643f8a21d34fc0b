"""The `image_info` stage."""

from dataclasses import dataclass
from typing import Any

from ...contracts.item import Item
from ...contracts.transform import StageContext, Transform
from ...core.members import IMAGE_FIELDS, Need, only_picture, spellings
from . import jpeg, pillow
from .decode import as_bytes
from .finding import image_field
from .formats import format_of, without_pixels

INFO_FIELDS = ("width", "height", "format")


@dataclass(frozen=True, repr=False)
class ImageInfo(Transform):
    name = "image_info"
    needs_samples = True
    field: str | None

    def needs(self) -> tuple[Need, ...]:
        return (Need(spellings(self.field) if self.field else IMAGE_FIELDS),)

    def makes(self) -> tuple[str, ...]:
        return INFO_FIELDS

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        data = value[image_field(value, self.field)]
        data = data if type(data) is bytes else as_bytes(only_picture(data))
        value["width"], value["height"], value["format"] = size_and_format(data)
        return value


def size_and_format(data: bytes) -> tuple[int, int, str]:
    """The upright width and height."""
    if header := jpeg.read_header(data, exif=True):
        height, width, turn, *_ = header
        return (height, width, "jpeg") if turn.transpose else (width, height, "jpeg")
    format = format_of(data) or ""
    image = pillow.open_header(without_pixels(data) if format == "PNG" else data)
    is_turned = format != "TIFF" and pillow.turn_of(image).transpose  # Pillow turns those itself
    width, height = image.size[::-1] if is_turned else image.size
    return width, height, format.lower()
