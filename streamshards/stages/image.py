"""The `decode_image` stage."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor

from ..errors import BadData, ConfigError, check_callable, check_choice
from ..items import Chunk, Item
from ..limits import DEFAULT_LIMITS, Limits
from ..sources.names import IMAGE_FIELDS, Need
from . import geometry, jpeg, pillow, resize
from .base import ItemStage, Place, fields_of, missing
from .blocks import rows_of
from .geometry import Cut, Framing, Size, Turn
from .jpeg_chunks import Job, decode_all, job_for, room_for, usual_job_for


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
    handles_rows = True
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

    @property
    def framing(self) -> Framing:
        return Framing(self.size, self.crop, self.scale, self.ratio, self.flip)

    def run(self, items: Chunk, place: Place) -> None:
        if self.size is None or not resize.HAS_BOX_RESIZER:
            self.run_each(items, place)
            return
        framing, fast, limits, is_random = self.framing, self.fast, self.limits, self.is_random
        groups: dict[tuple[int, int], list[tuple[bytes, Job, Item, str]]] = defaultdict(list)
        others = []
        for item in items:
            try:
                data = item.value[field := self.find(item.value)]
                job = None
                if type(data) is bytes and (header := jpeg.read_header(data, self.exif)):
                    pillow.check_pixels(header.height, header.width, limits)
                    if is_random:
                        job = job_for(header, framing, fast, place.seed(item))
                    else:
                        job = usual_job_for(header, framing, fast, 0)
            except Exception as error:
                self.blame(item, error, place)
                continue
            if job:
                groups[job.upright_shape].append((data, job, item, field))
            else:
                others.append(item)
        for group in groups.values():
            self._run_jpegs(group, place)
        self.run_each(others, place)

    def _run_jpegs(self, group: list[tuple[bytes, Job, Item, str]], place: Place) -> None:
        payloads, jobs, items, fields = zip(*group)
        block, failures = decode_all(payloads, jobs)
        images: list[Any] = rows_of(block)
        if not place.wants_rows or self.crop == "pad":
            # Copies, so that one image that is kept does not keep the whole block.
            images = [self.framed(torch.from_numpy(planes.copy())) for planes in block]
        for index, (item, field, image) in enumerate(zip(items, fields, images)):
            data = item.value.pop(field)
            try:
                if index in failures:
                    if error := failures[index]:
                        raise error
                    image = self._with_pillow(data, place.seed(item))
                item.value["image"] = image
            except Exception as error:
                self.blame(item, error, place)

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
        found = _image_fields(tuple(sample)) or [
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
        if header := jpeg.read_header(data, self.exif):
            pillow.check_pixels(header.height, header.width, self.limits)
            cut, turn = self.framing.plan(header.height, header.width, header.turn, seed)
            decoding = jpeg.decoding_for(header, cut if resize.HAS_BOX_RESIZER else None, self.fast)
            pixels = jpeg.decode(data, decoding, room_for(decoding.shape))
            if pixels is not None:
                return self._finished(pixels, cut, decoding.shrink, turn)
        return self._with_pillow(data, seed)

    def _with_pillow(self, data: bytes, seed: int) -> Any:
        image, turn = pillow.decode(data, self.exif, self.background, self.limits)
        cut, turn = self.framing.plan(image.height, image.width, turn, seed)
        return self._finished(np.array(image.convert("RGBX")), cut, 1, turn)

    def _finished(self, pixels: resize.Pixels, cut: Cut | None, shrunk: int, turn: Turn) -> Any:
        if self.transform:
            return self.transform(_as_image(pixels, turn))
        planes = resize.resized(pixels, cut, shrunk) if cut else pixels.transpose(2, 0, 1)[:3]
        return self.framed(torch.from_numpy(resize.turned(planes, turn).copy()))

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


@functools.lru_cache(256)
def _image_fields(fields: tuple[str, ...]) -> list[str]:
    return fields_of(fields, IMAGE_FIELDS)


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
