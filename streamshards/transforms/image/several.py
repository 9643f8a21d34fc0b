"""The `decode_images` stage."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...contracts.item import Chunk, Item
from ...contracts.recipe import Stage
from ...contracts.transform import StageContext
from ...core.errors import BadData
from ...core.members import Need
from .decode import DecodeImage
from .finding import pictures_of
from .on_device import DecodeImageOnDevice

ENCODED = "__encoded__"


class Encoded(NamedTuple):
    """The pictures that were decoded into `field`."""

    field: str
    pictures: list[Any]


@dataclass(frozen=True, repr=False)
class DecodeImages(DecodeImage):
    """With `keeps_encoded`, it also sets ENCODED."""

    name = "decode_images"
    makes_lists = True
    field: tuple[str, ...] | None = None
    keeps_encoded: bool = dataclasses.field(default=False, repr=False)

    @property
    def fields(self) -> tuple[str | None, ...]:
        return self.out  # where `run` gathers them

    def needs(self) -> tuple[Need, ...]:
        return ()

    def makes(self) -> tuple[str, ...]:
        return self.out

    def run(self, items: Chunk, context: StageContext) -> None:
        (out,) = self.out
        for item in items:
            try:
                fields, pictures = pictures_of(item.value, self.field, self.limits)
                for field in () if self.keeps_bytes else fields:
                    item.value.pop(field, None)
                item.value[out] = pictures
                if self.keeps_encoded:
                    item.value[ENCODED] = Encoded(out, pictures)
            except Exception as error:
                self.blame(item, error, context)
        super().run([item for item in items if item.value is not None], context)


@dataclass(frozen=True, repr=False)
class DecodeImagesOnDevice(DecodeImages, DecodeImageOnDevice):
    pass


def several_of(
    one: Stage, fields: tuple[str, ...] | None, out: str, max_pixels: int, fast: bool
) -> DecodeImages:
    """With the other settings of a `decode_image` stage."""
    kind = DecodeImagesOnDevice if one.target else DecodeImages
    own: dict[str, Any] = {"field": fields, "out": (out,), "max_pixels": max_pixels, "fast": fast}
    return kind(**vars(one) | own)


def decoded_apart(stage: DecodeImage, content: Any, item: Item, context: StageContext) -> Any:
    """What the stage makes of a picture, or a list of them, that is no item's field. It raises."""
    alone = Item({stage.fields[0]: content}, item.url, item.key, item.salt, None)
    DecodeImage.run(stage, [alone], context._replace(batched=False, wants_rows=False))
    if alone.error:
        raise alone.error.__cause__ or BadData(getattr(alone.error, "reason", ""))
    return alone.value[stage.outs[0]]
