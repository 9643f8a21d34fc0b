"""The image as a model gets it: upright, whole, and of at most so many pixels."""

import io
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from ..api.pipeline import Pipeline
from ..contracts.item import Chunk, Item
from ..contracts.recipe import Recipe, Stage
from ..contracts.transform import StageContext
from ..core.errors import BadData
from ..core.members import only_picture
from ..transforms.image import jpeg, native, pillow
from ..transforms.image.decode import DecodeImage
from ..transforms.image.finding import image_field
from ..transforms.image.geometry import UPRIGHT, longer_side
from ..transforms.image.jpeg_damage import complaint_about
from ..transforms.image.several import decoded_apart

MAX_PIXELS = 1 << 20
_QUALITY = 92
_LONGEST_JPEG_SIDE = 65_500


@dataclass(frozen=True, repr=False)
class BoundedImage(DecodeImage):
    """Sets `image` to a PIL image, or to a JPEG's bytes. `max_pixels=0` keeps any size."""

    handles_rows = False
    as_jpeg: bool = False

    def joined_to(self, before: list[Stage], recipe: Recipe) -> list[Stage]:
        return [*before, self]  # it takes an image that is decoded already, and needs no warning

    def run(self, items: Chunk, context: StageContext) -> None:
        self.run_each(items, context)

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        if not isinstance(image := only_picture(value.get("image")), Image.Image | torch.Tensor):
            image = only_picture(value.pop(image_field(value, None)))
        return value | {"image": self.bounded(image, self.max_pixels, item, context)}

    def bounded(self, data: Any, most: int, item: Item, context: StageContext) -> Any:
        if isinstance(data, Image.Image | torch.Tensor):
            image = self._shrunk(_as_picture(data), most)
        elif not isinstance(data, bytes):
            raise BadData(f"the image must be one picture, not a {type(data).__name__}")
        else:
            header = jpeg.read_header(data, exif=True)
            size: Any = header or pillow.open_header(data)
            pillow.check_pixels(size.height, size.width, self.limits)
            side = self._longer_side(size.width, size.height, most)
            is_fit = self.as_jpeg and header and header.turn == UPRIGHT and not side
            if is_fit and (native.finds_no_flaw(data, size) or not complaint_about(data, "RGB")):
                return data
            decode = DecodeImage(side, "image", "fit" if side else "center", limits=self.limits)
            image = _as_picture(decoded_apart(decode, data, item, context))
        return encoded(image) if self.as_jpeg else image

    def _shrunk(self, image: Image.Image, most: int) -> Image.Image:
        if (side := self._longer_side(*image.size, most)) is None:
            return image
        width, height = (max(1, round(each * side / max(image.size))) for each in image.size)
        return image.resize((width, height), Image.Resampling.BICUBIC)

    def _longer_side(self, width: int, height: int, most: int) -> int | None:
        """None if the picture is small enough."""
        side = longer_side(height, width, most or width * height)
        side = min(side, _LONGEST_JPEG_SIDE) if self.as_jpeg else side
        return side if side < max(width, height) else None


def with_image(pipeline: Pipeline, max_pixels: int) -> Pipeline:
    limits = pipeline._recipe.limits
    return pipeline._then(BoundedImage(limits=limits, max_pixels=max_pixels))


def encoded(image: Image.Image) -> bytes:
    image.save(out := io.BytesIO(), "JPEG", quality=_QUALITY)
    return out.getvalue()


def _as_picture(image: Image.Image | torch.Tensor) -> Image.Image:
    if isinstance(image, Image.Image):
        return image.convert("RGB")
    if image.dtype != torch.uint8 or image.ndim != 3 or len(image) != 3:
        raise BadData(f"a decoded image must be uint8, 3 x H x W, not {image.dtype} {image.shape}")
    return Image.merge("RGB", list(map(Image.fromarray, image.cpu().numpy())))
