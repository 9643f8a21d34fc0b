"""The `decode_image` stage."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor

from ..errors import BadData, ConfigError, check_callable, check_choice
from ..items import Chunk, Item
from ..limits import DEFAULT_LIMITS, Limits
from ..seeds import uniform
from ..sources.names import IMAGE_FIELDS, Need
from . import geometry, jpeg, pillow, resize
from .base import ItemStage, Place, fields_of, missing
from .geometry import UPRIGHT, Cut, Size, Turn

# A JPEG is decoded at 1/2, 1/4 or 1/8 only if that leaves this many times the pixels wanted along
# each side. The margins keep 50 dB and, with `fast`, 35 dB against a full decode.
_MARGIN, _FAST_MARGIN = 3.0, 1.125


def colour_of(background: Any) -> tuple[int, int, int] | None:
    if background is None:
        return None
    try:
        colour = ImageColor.getrgb(background)[:3] if isinstance(background, str) else background
        red, green, blue = bytes(tuple(colour))
    except (ValueError, TypeError):
        raise ConfigError(f"background must be a colour or None, not {background!r}") from None
    return red, green, blue


@dataclass(frozen=True, repr=False)
class DecodeImage(ItemStage):
    name = "decode_image"
    size: Size | None = None
    field: str | None = None
    crop: str = "center"
    fast: bool = False
    transform: Callable[[Image.Image], Any] | None = None
    exif: bool = True
    background: tuple[int, int, int] | None = (255, 255, 255)
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: float = 0.0
    limits: Limits = dataclasses.field(default=DEFAULT_LIMITS, repr=False)

    def __post_init__(self) -> None:
        check_choice("crop", self.crop, "center", "random", "pad", "fit")
        if self.transform is not None:
            check_callable("transform", self.transform)
            if self.size is not None:
                raise ConfigError("decode_image takes a size or a transform, not both")
        if self.size is None and (self.crop != "center" or self.fast):
            raise ConfigError("crop= and fast= need a size")
        for name, span in (("scale", self.scale), ("ratio", self.ratio)):
            if not isinstance(span, tuple) or len(span) != 2 or not 0 < span[0] <= span[1]:
                raise ConfigError(f"{name} must be (low, high) with 0 < low <= high, not {span!r}")
        if not isinstance(self.flip, int | float) or not 0 <= self.flip <= 1:
            raise ConfigError(f"flip must be a probability, not {self.flip!r}")
        options = self.scale, self.ratio, self.flip
        if self.crop != "random" and options != (DecodeImage.scale, DecodeImage.ratio, 0):
            raise ConfigError('scale=, ratio= and flip= belong to crop="random"')

    @property
    def is_random(self) -> bool:
        return self.crop == "random"

    @property
    def runs_user_code(self) -> bool:
        return self.transform is not None

    def needs(self) -> tuple[Need, ...]:
        return (Need((self.field,) if self.field else IMAGE_FIELDS),)

    def makes(self) -> tuple[str, ...]:
        return ("image",)

    def run(self, items: Chunk, place: Place) -> None:
        """Plain JPEGs go in three loops. Decoding empties the processor's caches, so Python code
        between two images costs several times what it does in a loop of its own."""
        jobs = {}
        for item in () if self.size is None else items:
            with contextlib.suppress(Exception):  # `apply` takes the rest, and words complaints
                data = item.value[field := self.find(item.value)]
                if header := jpeg.read_header(data, self.exif):
                    pillow.check_pixels(header.height, header.width, self.limits)
                    cut, turn = self.plan(*header, place.seed(item) if self.is_random else 0)
                    assert cut is not None
                    shrink = self._shrink(cut)
                    jobs[item] = field, data, header, shrink, resize.Resizing(cut, shrink), turn
        done = {}
        for item, (_, data, header, shrink, resizing, turn) in jobs.items():
            try:
                if (pixels := jpeg.decode(data, header, shrink)) is not None:
                    done[item] = resize.turned(resizing(pixels), turn)
            except Exception as error:
                self.blame(item, error, place)
        for item, planes in done.items():
            del item.value[jobs[item][0]]
            item.value["image"] = self.framed(torch.from_numpy(planes))
        self.run_each([item for item in items if item not in done and not item.error], place)

    def apply(self, value: Any, item: Item, place: Place) -> Any:
        data = value.pop(self.find(value))
        seed = place.seed(item) if self.is_random else 0
        if isinstance(data, list):
            value["image"] = [self.decode(each, seed + n) for n, each in enumerate(data)]
        else:
            value["image"] = self.decode(data, seed)
        return value

    def find(self, sample: dict[str, Any]) -> str:
        if self.field:
            if self.field not in sample:
                raise missing(f"field {self.field!r}", sample)
            return self.field
        found = fields_of(sample, IMAGE_FIELDS) or [
            field for field, data in sample.items() if _holds_images(field, data)
        ]
        if not found:
            raise missing("image", sample)
        if len(found) > 1:
            raise BadData(
                f"the sample has several images ({', '.join(found)}); pick one with field=, or if "
                'the file names hold dots pass split="last-dot" to ss.shards'
            )
        return found[0]

    def decode(self, data: Any, seed: int) -> Any:
        if not isinstance(data, bytes):
            if not isinstance(data, bytearray | memoryview):
                raise BadData(f"the image must be encoded bytes, not {type(data).__name__}")
            data = bytes(data)
        pixels, cut, shrink = None, None, 1
        if header := jpeg.read_header(data, self.exif):
            pillow.check_pixels(header.height, header.width, self.limits)
            cut, turn = self.plan(*header, seed)
            shrink = self._shrink(cut)
            pixels = jpeg.decode(data, header, shrink)
        if pixels is None:
            image, turn = pillow.decode(data, self.exif, self.background, self.limits)
            (cut, turn), shrink = self.plan(image.height, image.width, turn, seed), 1
            pixels = np.array(image.convert("RGBX"))
        if self.transform:
            return self.transform(_as_image(pixels, turn))
        planes = resize.Resizing(cut, shrink)(pixels) if cut else pixels.transpose(2, 0, 1)[:3]
        return self.framed(torch.from_numpy(resize.turned(planes, turn)))

    def plan(self, height: int, width: int, turn: Turn, seed: int) -> tuple[Cut | None, Turn]:
        """The cut of the stored picture, and how to turn the result."""
        if self.size is None:
            return None, turn
        if turn.transpose:
            height, width = width, height
        out = geometry.as_pair(self.size)
        if self.crop == "center":
            cut = geometry.center(height, width, out)
        elif self.crop == "random":
            cut = geometry.random_region(height, width, out, self.scale, self.ratio, seed)
        else:
            cut = geometry.inside(height, width, out, enlarge=self.crop == "pad")
        if turn != UPRIGHT:
            cut = geometry.as_stored(cut, height, width, turn)
        if self.flip and uniform(seed, 0) < self.flip:
            turn = turn._replace(flip_columns=not turn.flip_columns)
        return cut, turn

    def framed(self, image: torch.Tensor) -> torch.Tensor:
        if self.crop != "pad" or self.size is None:
            return image
        (height, width), (_, rows, columns) = geometry.as_pair(self.size), image.shape
        canvas = (
            image.new_tensor(self.background or (0, 0, 0)).view(3, 1, 1).repeat(1, height, width)
        )
        top, left = (height - rows) // 2, (width - columns) // 2
        canvas[:, top : top + rows, left : left + columns] = image
        return canvas

    def _shrink(self, cut: Cut | None) -> int:
        if cut is None or not resize.HAS_BOX_RESIZER:
            return 1
        rows, columns = cut
        spare = min(rows.region[1] / rows.resized, columns.region[1] / columns.resized)
        spare /= _FAST_MARGIN if self.fast else _MARGIN
        if min(rows.region[1], columns.region[1]) < 64:
            return 1
        return 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1


def _holds_images(field: str, data: Any) -> bool:
    first = data[0] if isinstance(data, list) and data else data
    return field in ("image", "images") or (
        isinstance(first, bytes) and bool(pillow.format_of(first))
    )


def _as_image(pixels: resize.Pixels, turn: Turn) -> Image.Image:
    image = Image.frombytes("RGB", pixels.shape[1::-1], pixels.data, "raw", "RGBX")
    steps = (
        Image.Transpose.TRANSPOSE,
        Image.Transpose.FLIP_TOP_BOTTOM,
        Image.Transpose.FLIP_LEFT_RIGHT,
    )
    for step, wanted in zip(steps, turn):
        image = image.transpose(step) if wanted else image
    return image
