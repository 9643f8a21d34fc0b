"""The image as a model gets it: upright, whole, and of at most so many pixels."""

import io
import math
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
from ..transforms.image.geometry import UPRIGHT
from ..transforms.image.jpeg_damage import complaint_about

MAX_PIXELS = 1 << 20
_QUALITY = 92
_LONGEST_JPEG_SIDE = 65_500


@dataclass(frozen=True, repr=False)
class BoundedImage(DecodeImage):
    """Sets `image` to a PIL image, or to a JPEG's bytes. `max_pixels=0` keeps any size."""

    handles_rows = False
    max_pixels: int = 0
    as_jpeg: bool = False

    def joined_to(self, before: list[Stage], recipe: Recipe) -> list[Stage]:
        return [*before, self]  # it takes an image that is decoded already, and needs no warning

    def run(self, items: Chunk, context: StageContext) -> None:
        self.run_each(items, context)

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        if isinstance(decoded := only_picture(value.get("image")), Image.Image | torch.Tensor):
            image = self._shrunk(_as_picture(decoded))
        else:
            data = only_picture(value.pop(image_field(value, None)))
            if not isinstance(data, bytes):
                raise BadData(f"the image must be one picture, not a {type(data).__name__}")
            header = jpeg.read_header(data, exif=True)
            size: Any = header or pillow.open_header(data)
            pillow.check_pixels(size.height, size.width, self.limits)
            side = self._longer_side(size.width, size.height)
            is_fit = self.as_jpeg and header and header.turn == UPRIGHT and not side
            if is_fit and (native.finds_no_flaw(data, size) or not complaint_about(data, "RGB")):
                return value | {"image": data}
            image = self._decoded(data, side, item, context)
        return value | {"image": encoded(image) if self.as_jpeg else image}

    def _decoded(self, data: bytes, side: int | None, item: Item, context: StageContext) -> Any:
        alone = Item({"image": data}, item.url, item.key, item.salt, None)
        decode = DecodeImage(side, "image", "fit" if side else "center", limits=self.limits)
        decode.run([alone], context._replace(wants_rows=False))
        if alone.error:
            raise alone.error.__cause__ or BadData(getattr(alone.error, "reason", ""))
        return _as_picture(alone.value["image"])

    def _shrunk(self, image: Image.Image) -> Image.Image:
        if (side := self._longer_side(*image.size)) is None:
            return image
        width, height = (max(1, round(each * side / max(image.size))) for each in image.size)
        return image.resize((width, height), Image.Resampling.BICUBIC)

    def _longer_side(self, width: int, height: int) -> int | None:
        """None if the picture is small enough."""
        short, long = sorted((width, height))
        most = self.max_pixels or width * height
        side = min(long, most, math.isqrt(most * long // short))
        side = min(side, _LONGEST_JPEG_SIDE) if self.as_jpeg else side
        while side * max(1, round(short * side / long)) > most:
            side -= 1
        return side if side < long else None


def with_image(pipeline: Pipeline, max_pixels: int, as_jpeg: bool = False) -> Pipeline:
    limits = pipeline._recipe.limits
    return pipeline._then(BoundedImage(limits=limits, max_pixels=max_pixels, as_jpeg=as_jpeg))


def encoded(image: Image.Image) -> bytes:
    image.save(out := io.BytesIO(), "JPEG", quality=_QUALITY)
    return out.getvalue()


def _as_picture(image: Image.Image | torch.Tensor) -> Image.Image:
    if isinstance(image, Image.Image):
        return image.convert("RGB")
    if image.dtype != torch.uint8 or image.ndim != 3 or len(image) != 3:
        raise BadData(f"a decoded image must be uint8, 3 x H x W, not {image.dtype} {image.shape}")
    return Image.merge("RGB", list(map(Image.fromarray, image.cpu().numpy())))
