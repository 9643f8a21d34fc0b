"""The `decode_image` stage."""

import contextlib
import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch
from PIL import Image, ImageColor

from ...contracts.item import Chunk, Item
from ...contracts.recipe import Recipe, Stage
from ...contracts.transform import StageContext, Transform
from ...core.errors import BadData, ConfigError, check_callable, check_choice, check_int
from ...core.limits import DEFAULT_LIMITS, Limits
from ...core.members import IMAGE_FIELDS, Need, spellings
from ..batching.blocks import array_of, rows_of, tensor_of
from . import geometry, jpeg, pillow, resize
from .budget import room_for
from .finding import image_field
from .geometry import BUCKET_FIELDS, UPRIGHT, Framing, Orientation, Size
from .jpeg_chunks import JpegPlan, decode_all, drawn_plan_for, plan_for, usual_plan_for

MASK_NAME = re.compile("mask|label|seg", re.IGNORECASE)
# Its bytes, its plan if it is a JPEG, its seed, its item, and where in the sample it goes.
Picture: TypeAlias = tuple[bytes, JpegPlan | None, int, Item, Any, Any]
# The upright size of each sample's first picture, where several share a crop.
Leads: TypeAlias = dict[Item, tuple[int, int]]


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
class DecodeImage(Transform):
    name = "decode_image"
    needs_samples = True
    handles_rows = True
    # Each picture of a list then has a bucket of its own, which no field describes.
    makes_lists: ClassVar[bool] = False
    size: Size | None = None
    field: str | tuple[str, ...] | None = None
    crop: str = "center"
    fast: bool = False
    transform: Callable[[Image.Image], Any] | None = None
    exif: bool = True
    background: tuple[int, int, int] | None = (255, 255, 255)
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: float = 0.0
    out: tuple[str, ...] = ()
    keeps_bytes: bool = False
    buckets: tuple[tuple[int, int], ...] = ()
    limits: Limits = dataclasses.field(default=DEFAULT_LIMITS, repr=False)
    max_pixels: int = 0  # for any number

    def __post_init__(self) -> None:
        check_choice("crop", self.crop, "center", "random", "pad", "fit")
        if len(set(self.outs)) != len(self.fields) or len(self.outs) != len(self.fields):
            raise ConfigError("out must have a name of its own for each picture in field")
        if self.transform is not None and len(self.fields) > 1:
            raise ConfigError(
                "a transform sees one picture at a time, so they would not crop alike"
            )
        if self.transform is not None:
            check_callable("transform", self.transform)
        if self.buckets and (self.size or self.crop in ("pad", "fit")):
            raise ConfigError('buckets= takes no size, and crop="center" or "random"')
        is_sized = self.size is not None or self.buckets
        if not is_sized and (self.crop != "center" or (self.fast and not self.max_pixels)):
            raise ConfigError("crop= and fast= need a size")
        sizes = self.buckets or [geometry.as_pair(self.size or 0)]
        most = check_int("max_pixels", self.max_pixels, 0)
        if most and self.crop != "fit" and any(rows * columns > most for rows, columns in sizes):
            raise ConfigError(f"that size has more than max_pixels={most}")
        for name, span in (("scale", self.scale), ("ratio", self.ratio)):
            if not isinstance(span, tuple) or len(span) != 2 or not 0 < span[0] <= span[1]:
                raise ConfigError(f"{name} must be (low, high) with 0 < low <= high, not {span!r}")
        if not isinstance(self.flip, int | float) or not 0 <= self.flip <= 1:
            raise ConfigError(f"flip must be a probability, not {self.flip!r}")
        zooms = (self.scale, self.ratio) != (DecodeImage.scale, DecodeImage.ratio)
        if self.buckets and zooms:
            raise ConfigError("a picture just covers its bucket, so scale= and ratio= do not apply")
        if self.crop != "random" and (zooms or (self.flip and not self.buckets)):
            raise ConfigError('scale=, ratio= and flip= belong to crop="random"')

    @property
    def is_random(self) -> bool:
        return self.crop == "random" or bool(self.flip)

    @property
    def runs_user_code(self) -> bool:
        return self.transform is not None

    def joined_to(self, before: list[Stage], recipe: Recipe) -> list[Stage]:
        """An earlier stage that decodes the same member to another field leaves it for this one."""
        before = [
            dataclasses.replace(stage, keeps_bytes=True)
            if isinstance(stage, DecodeImage)
            and stage.field == self.field
            and (stage.out or self.out)
            else stage
            for stage in before
        ]
        return super().joined_to(before, recipe)

    def needs(self) -> tuple[Need, ...]:
        return tuple(Need(spellings(field) if field else IMAGE_FIELDS) for field in self.fields)

    def makes(self) -> tuple[str, ...]:
        return (*self.outs, *BUCKET_FIELDS) if self.buckets else self.outs

    @property
    def fields(self) -> tuple[str | None, ...]:
        return self.field if isinstance(self.field, tuple) else (self.field,)

    @property
    def outs(self) -> tuple[str, ...]:
        return self.out or (self.field if isinstance(self.field, tuple) else ("image",))

    @property
    def pictures(self) -> tuple[str, ...]:
        """The fields that `normalize` changes. Further ones may be masks."""
        return tuple(name for name in self.outs[:1] if not MASK_NAME.search(name))

    @property
    def decodes(self) -> bool:
        return not self.transform

    @property
    def framing(self) -> Framing:
        crop = self.size, self.crop, self.scale, self.ratio, self.flip, self.buckets
        return Framing(*crop, max_pixels=self.max_pixels)

    def run(self, items: Chunk, context: StageContext) -> None:
        # Pictures that keep their size may be large, so they are not all decoded at once.
        bounded = self.size or self.buckets or self.target
        for some in [items] if bounded else ([item] for item in items):
            if len(self.outs) == 1:
                self._decode_items(some, self.fields[0], self.outs[0], context, None)
                continue
            leads: Leads = {}
            # All are taken out first, since one's result may go where another's bytes are.
            for item in some:
                try:
                    item.value |= dict(zip(self.outs, self._taken(item.value)))
                except Exception as error:
                    self.blame(item, error, context)
            for out in self.outs:
                left = [item for item in some if item.value is not None]
                self._decode_items(left, out, out, context, leads)

    def _taken(self, sample: dict[str, Any]) -> list[Any]:
        take = sample.get if self.keeps_bytes else sample.pop
        return [take(image_field(sample, field)) for field in self.fields]

    def _framing_of(
        self, size: tuple[int, int], turn: Orientation, seed: int, item: Item, leads: Leads | None
    ) -> Framing:
        """The first picture of a sample decides the crop, and the fields that describe it."""
        framing = self.framing
        if leads is not None:
            if item in leads:
                return framing._replace(like=leads[item])
            leads[item] = size[::-1] if turn.transpose else size
        if self.buckets and not self.makes_lists:
            item.value.update(framing.conditioning(*size, turn, seed))
        return framing

    def _decode_items(
        self, items: Chunk, field: str | None, out: str, context: StageContext, leads: Leads | None
    ) -> None:
        framing, fast, limits, is_random = self.framing, self.fast, self.limits, self.is_random
        is_plain = leads is None and (self.makes_lists or not self.buckets)
        planner = plan_for if is_random else usual_plan_for
        if is_plain and self.crop == "random" and self.size and not self.target:
            planner = drawn_plan_for
        groups: dict[Any, list[Picture]] = defaultdict(list)
        for item in items:
            try:
                take = item.value.get if self.keeps_bytes else item.value.pop
                content = take(image_field(item.value, field))
                seed = context.seed(item) if is_random else 0
                holder = item.value
                slots: list[Any] = [(out, content, seed)]
                if isinstance(content, list):
                    if not is_plain:
                        raise BadData("a list of images has no one bucket or crop")
                    holder = item.value[out] = list(content)
                    slots = [(n, each, seed + n * is_random) for n, each in enumerate(content)]
                for slot, data, seed in slots:
                    data, plan = data if type(data) is bytes else as_bytes(data), None
                    if header := jpeg.read_header(data, self.exif):
                        pillow.check_pixels(header.height, header.width, limits)
                        if not is_plain:
                            framing = self._framing_of(header[:2], header.turn, seed, item, leads)
                        plan = planner(header, framing, fast, seed)
                    groups[plan and plan.upright_shape].append(
                        (data, plan, seed, item, holder, slot)
                    )
            except Exception as error:
                self.blame(item, error, context)
        for pictures in groups.values():
            self._decode_pictures(pictures, context, leads)
        for item in items if self.transform else ():
            try:
                if item.value is not None:
                    item.value[out] = context.call(
                        [item], self._transformed, item.value[out], context
                    )
            except Exception as error:
                self.blame(item, error, context)

    def _transformed(self, image: Any, context: StageContext) -> Any:
        if isinstance(image, list):
            return [self._transformed(each, context._replace(wants_rows=False)) for each in image]
        assert self.transform
        result = self.transform(pillow.picture_of(array_of(image)))
        is_cropped = bool(self.size or self.buckets or self.makes_lists)
        if result is None and is_cropped:
            raise ConfigError("the transform returned None. Does it lack a return?")
        if not isinstance(result, Image.Image) or not is_cropped:
            return result
        planes = pillow.planes_of(result)
        return rows_of(planes[np.newaxis])[0] if context.wants_rows else torch.from_numpy(planes)

    def _decode_pictures(
        self, pictures: list[Picture], context: StageContext, leads: Leads | None
    ) -> None:
        payloads, plans, *_ = zip(*pictures)
        images = self.decode_jpegs(payloads, plans, context) if plans[0] else plans
        for (data, _, seed, item, holder, slot), image in zip(pictures, images):
            try:
                if type(image) is not tuple or type(holder) is list or not context.wants_rows:
                    image = self._with_pillow(data, seed, item, leads) if image is None else image
                    image = self.finished(image, context)
                holder[slot] = image
            except Exception as error:
                self.blame(item, error, context)

    def decode_jpegs(
        self, payloads: Sequence[bytes], plans: Sequence[JpegPlan], context: StageContext
    ) -> list[Any]:
        """For each, its upright pixels, an error, or None if Pillow should try."""
        with room_for(max(plan.pixels for plan in plans)):
            block, failures = decode_all(payloads, plans)
        # Copies, so that one image that is kept does not keep the whole block.
        images: list[Any] = (
            rows_of(block)
            if context.wants_rows and self.crop != "pad"
            else [torch.from_numpy(each.copy() if len(block) > 1 else each) for each in block]
        )
        for index, failure in failures.items():
            images[index] = failure
        return images

    def finished(self, image: Any, context: StageContext) -> Any:
        if isinstance(image, Exception):
            raise image
        return self._framed(tensor_of(image))

    def _with_pillow(self, data: bytes, seed: int, item: Item, leads: Leads | None) -> torch.Tensor:
        with self._opened(data, item) as (bands, shape, turn):
            cut, turn = self._framing_of(shape, turn, seed, item, leads).plan(*shape, turn, seed)
            planes = resize.planes_of(bands, shape, cut)
        return torch.from_numpy(resize.turned(planes, turn).copy())

    @contextlib.contextmanager
    def _opened(
        self, data: bytes, item: Item
    ) -> Iterator[tuple[Iterator[resize.Pixels], tuple[int, int], Orientation]]:
        """Through Pillow: the picture's bands, its shape and how to turn it."""
        image = pillow.open_header(data)
        pillow.check_pixels(image.height, image.width, self.limits)
        with room_for(image.height * image.width):
            image = pillow.load(image, data, item)
            turn = pillow.turn_of(image) if self.exif else UPRIGHT
            bands = pillow.rgbx_bands(image, self.exif or bool(self.background), self.background)
            with contextlib.closing(image), contextlib.closing(bands):
                yield bands, (image.height, image.width), turn

    def _framed(self, image: torch.Tensor) -> torch.Tensor:
        if self.crop != "pad" or self.size is None:
            return image
        (height, width), (_, rows, columns) = geometry.as_pair(self.size), image.shape
        canvas = (
            image.new_tensor(self.background or (0, 0, 0)).view(3, 1, 1).repeat(1, height, width)
        )
        top, left = (height - rows) // 2, (width - columns) // 2
        canvas[:, top : top + rows, left : left + columns] = image
        return canvas


def as_bytes(data: Any) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise BadData(f"the image must be encoded bytes, not {type(data).__name__}")
    return bytes(data)
