"""The fields of a sample that stages look for."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from .errors import BadData

_COMMON_IMAGES = ("jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "avif", "bmp", "tif", "tiff")
IMAGE_FIELDS = (*_COMMON_IMAGES, "heic", "heif", "jxl")
TEXT_FIELDS = ("json", "txt")
PLAIN_TEXT_FIELDS = ("txt", "text", "transcript")
JSON_FIELDS = ("json", "jsn")
CONVERSATION_FIELDS = ("messages", "conversations", "conversation", "texts")
NUMBER_FIELDS = ("cls", "cls2", "class", "count", "index", "inx", "id")
VIDEO_FIELDS = ("mp4", "m4v", "mov", "mkv", "webm", "avi")
AUDIO_FIELDS = ("wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "aac")
SOUND_FIELDS = (*AUDIO_FIELDS, *VIDEO_FIELDS)
ARRAY_FIELDS = ("npy", "npz", "safetensors", "pt", "pth")
GZIPPED_TEXT = ("json.gz", "txt.gz")
_MEDIA_FIELDS = frozenset((*IMAGE_FIELDS, *SOUND_FIELDS, *ARRAY_FIELDS))


class Need(NamedTuple):
    """A sample is complete only with one of these fields."""

    fields: tuple[str, ...]
    by_hand: bool = False

    @property
    def usual(self) -> bool:
        """Whether it is a stage's default, and no name that the user gave."""
        return self.fields in (IMAGE_FIELDS, TEXT_FIELDS, VIDEO_FIELDS, SOUND_FIELDS, ARRAY_FIELDS)

    def is_met_by(self, field: str) -> bool:
        if field in self.fields or self.by_hand:
            return field in self.fields
        unpacked = field.removesuffix(".gz") if field.endswith(GZIPPED_TEXT) else field
        return unpacked in self.fields or kind_of(unpacked) in self.fields


def kind_of(field: str) -> str:
    """`png` for `seg.png`."""
    return field.rpartition(".")[2]


def fields_of(sample: Iterable[str], kinds: tuple[str, ...]) -> list[str]:
    return [
        field for field in sample if field in kinds or ("." in field and kind_of(field) in kinds)
    ]


def image_fields(sample: Iterable[str]) -> list[str]:
    """A picture that needs a plug-in counts only where there is no other."""
    return fields_of(sample, _COMMON_IMAGES) or fields_of(sample, IMAGE_FIELDS)


def only_picture(value: Any) -> Any:
    """Tables often hold a row's picture in a list, as they would hold several."""
    if not isinstance(value, list):
        return value
    if len(value) != 1:
        raise BadData(f"the sample has a list of {len(value)} pictures, where one is needed")
    return value[0]


def with_lists_spread(
    sample: Mapping[str, Any], is_file: Callable[[Any], bool] = lambda each: isinstance(each, bytes)
) -> dict[str, Any]:
    """A list of files as fields of their own: `images` for one, else `images.0` and so on."""
    fields: dict[str, Any] = {}
    for name, value in sample.items():
        if isinstance(value, list) and value and all(map(is_file, value)):
            names = [f"{name}.{n}" for n in range(len(value))] if len(value) > 1 else [name]
            fields.update(zip(names, value))
        else:
            fields[name] = value
    return fields


def has_turns(sample: Mapping[str, Any]) -> bool:
    """Whether a row seems to hold a conversation, which needs no picture."""
    cells = (sample.get(field) for field in CONVERSATION_FIELDS)
    return any(isinstance(cell, list) and cell and isinstance(cell[0], dict) for cell in cells)


def is_media_name(name: str) -> bool:
    return "." in name and kind_of(name).lower() in _MEDIA_FIELDS


def spellings(choices: str) -> tuple[str, ...]:
    """The members that `find_field` would find."""
    names = (each.lstrip(".").lower() for each in choices.split(";"))
    return tuple(dict.fromkeys([choices, *choices.split(";"), *names]))


def find_field(sample: Mapping[str, Any], choices: str) -> str | None:
    """For `"jpg;png"` the first that is there, in any letter case."""
    if choices in sample:
        return choices
    for choice in choices.split(";"):
        if choice in sample:
            return choice
        wanted = choice.lstrip(".").lower()
        for field in sample:
            if str(field).lower() == wanted:
                return field
    return None


def missing(what: str, sample: Mapping[str, Any]) -> BadData:
    fields = ", ".join(repr(field) for field in sample if not str(field).startswith("__"))
    return BadData(f"the sample has no {what}, only {fields or 'its key'}")
