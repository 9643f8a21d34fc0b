"""The `encode_image` stage."""

import dataclasses
import io
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import simplejpeg
import torch
from PIL import Image

from ...contracts.item import Item
from ...contracts.transform import StageContext, Transform
from ...core.errors import BadData, ConfigError, check_choice, check_int
from ...core.limits import Limits
from ...core.members import IMAGE_FIELDS, image_fields, kind_of, missing
from ...io.text import parse_json
from ..encoding import as_picture
from .info import INFO_FIELDS

_EXTENSIONS = {"jpeg": "jpg", "png": "png", "webp": "webp"}


@dataclass(frozen=True, repr=False)
class EncodeImage(Transform):
    name = "encode_image"
    needs_samples = True
    format: str
    quality: int
    field: str
    limits: Limits = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        check_choice("format", self.format, *_EXTENSIONS)
        if check_int("quality", self.quality) > 100:
            raise ConfigError(f"quality runs from 1 to 100, so it cannot be {self.quality}")

    @property
    def member(self) -> str:
        """`jpg` for `image`, and `mask.jpg` for `mask` or `mask.png`."""
        is_named = kind_of(self.field) in IMAGE_FIELDS or self.field == "image"
        stem = self.field.rpartition(".")[0] if is_named else self.field
        return f"{stem}.{_EXTENSIONS[self.format]}".removeprefix(".")

    def makes(self) -> tuple[str, ...]:
        return (self.member,)

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        if self.field not in value:
            raise missing(f"field {self.field!r}", value)
        if isinstance(value[self.field], list):  # which an export writes as numbered members
            value[self.field] = [self._encoded(_picture(each)) for each in value[self.field]]
            return value
        picture, member = _picture(value.pop(self.field)), self.member
        if member in value:
            raise ConfigError(f"the sample has {member!r} already; keep() or rename() makes room")
        value[member] = self._encoded(picture)
        if "." not in member or len(image_fields(value)) == 1:
            self._describe(value, dict(zip(INFO_FIELDS, (*picture.size, self.format))))
        return value

    def _encoded(self, picture: Image.Image) -> bytes:
        if self.format == "jpeg" and picture.mode == "RGB":  # Pillow's encoder holds the GIL
            pixels = np.asarray(picture)
            return bytes(simplejpeg.encode_jpeg(pixels, self.quality, "RGB", "420", False))
        picture.save(out := io.BytesIO(), self.format, quality=self.quality)
        return out.getvalue()

    def _describe(self, sample: dict[str, Any], now: dict[str, Any]) -> None:
        """In its JSON too, where img2dataset keeps the size."""
        sample.update({name: now[name] for name in now if name in sample})
        given = sample.get("json")
        record = parse_json(given, self.limits) if isinstance(given, bytes) else given
        if not isinstance(record, dict):
            return
        if str(record.get("format")).lower() not in IMAGE_FIELDS:  # it means something else
            del now["format"]
        if changes := {name: new for name, new in now.items() if record.get(name, new) != new}:
            record = record | changes
            sample["json"] = json.dumps(record).encode() if isinstance(given, bytes) else record


def _picture(value: Any) -> Image.Image:
    if isinstance(value, torch.Tensor):
        return as_picture(value)
    if not isinstance(value, Image.Image):
        raise BadData(f"it takes a decoded picture, and not {type(value).__name__}")
    return value
