"""The fields of a sample that stages look for."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .errors import BadData

IMAGE_FIELDS = ("jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "avif", "bmp", "tif", "tiff")
TEXT_FIELDS = ("json", "txt")
VIDEO_FIELDS = ("mp4", "m4v", "mov", "mkv", "webm", "avi")
ARRAY_FIELDS = ("npy", "npz", "safetensors", "pt", "pth")


class Need(NamedTuple):
    """A sample is complete only with one of these fields."""

    fields: tuple[str, ...]
    by_hand: bool = False

    @property
    def usual(self) -> bool:
        """Whether it is a stage's default, and no name that the user gave."""
        return self.fields in (IMAGE_FIELDS, TEXT_FIELDS, VIDEO_FIELDS, ARRAY_FIELDS)

    def is_met_by(self, field: str) -> bool:
        return field in self.fields or (not self.by_hand and kind_of(field) in self.fields)


def kind_of(field: str) -> str:
    """`png` for `seg.png`."""
    return field.rpartition(".")[2]


def fields_of(sample: Iterable[str], kinds: tuple[str, ...]) -> list[str]:
    return [
        field for field in sample if field in kinds or ("." in field and kind_of(field) in kinds)
    ]


def missing(what: str, sample: Mapping[str, Any]) -> BadData:
    fields = ", ".join(repr(field) for field in sample if not str(field).startswith("__"))
    return BadData(f"the sample has no {what}, only {fields or 'its key'}")
