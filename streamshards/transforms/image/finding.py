"""Which fields of a sample are its pictures."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...core.errors import BadData
from ...core.limits import Limits
from ...core.members import IMAGE_FIELDS, fields_of, find_field, image_fields, missing
from ...io.listing import natural_order
from ..chat.conversations import conversation_in
from ..records import Values
from .formats import format_of

_PICTURE_COLUMN = re.compile(r"(?i)(?:image|img)s?[_.]?\d*")
_LIKELY_PICTURES = re.compile(r"(?i)(?:.*_)?(?:image|img|picture|photo|figure)s?_?\d*")


def image_field(sample: dict[str, Any], choices: str | None) -> str:
    if choices:
        if (field := find_field(sample, choices)) is None:
            raise missing(f"field {choices!r}", sample)
        return field
    found = _image_fields(tuple(sample)) or unnamed_images(sample)
    if not found:
        raise missing("image", sample)
    if len(found) > 1:
        raise BadData(
            f"the sample has several images ({', '.join(found)}); pick one with field=, or if "
            'the file names hold dots pass split="last-dot" to ss.shards'
        )
    return found[0]


_image_fields = functools.lru_cache(256)(image_fields)


def unnamed_images(sample: dict[str, Any]) -> list[str]:
    """Those that no extension tells, as in the columns of a table."""
    return [field for field, data in sample.items() if _holds_images(field, data)]


def _holds_images(field: str, data: Any) -> bool:
    first = data[0] if isinstance(data, list) and data else data
    return field in ("image", "images") or (isinstance(first, bytes) and bool(format_of(first)))


def picture_fields(sample: Mapping[str, Any]) -> list[str]:
    """All that hold pictures: members in natural order, or else columns in their own."""
    fields = [field for field in sample if isinstance(field, str) and listed(sample[field])]
    members = sorted(fields_of(fields, IMAGE_FIELDS), key=natural_order)
    return members or [field for field in fields if _is_picture_column(field, sample[field])]


def pictures_of(
    sample: Mapping[str, Any], named: Sequence[str] | None, limits: Limits
) -> tuple[list[str], list[Any]]:
    """The fields that hold a sample's pictures, and those in their order. There may be none."""
    if named:
        fields = [field for choices in named if (field := find_field(sample, choices))]
        if not fields and picture_fields(sample):
            raise missing(f"field {' or '.join(map(repr, named))}", sample)
    else:
        fields = _as_the_record_says(picture_fields(sample), sample, limits)
    return fields, [picture for field in fields for picture in listed(sample[field])]


def listed(cell: Any) -> list[Any]:
    if isinstance(cell, list | tuple):
        return list(cell)
    return [] if cell is None or (isinstance(cell, str) and not cell) else [cell]


def _is_picture_column(field: str, cell: Any) -> bool:
    """By its name too, so that a damaged picture is not taken for none."""
    if _PICTURE_COLUMN.fullmatch(field):
        return not all(isinstance(each, str | int) for each in listed(cell))
    is_named = bool(_LIKELY_PICTURES.fullmatch(field))
    return any(isinstance(each, bytes) and (is_named or format_of(each)) for each in listed(cell))


def _as_the_record_says(fields: list[str], sample: Mapping[str, Any], limits: Limits) -> list[str]:
    """`image`, `images` or the turns may name the members, or the files that they were made of."""
    values = Values({name: sample[name] for name in sample if name not in fields}, limits)
    cells = (listed(values.get(key)) for key in ("images", "image"))
    names = next(filter(None, ([x for x in cell if isinstance(x, str)] for cell in cells)), [])
    stem = _file_name(str(sample.get("__key__")))
    members = {name: field for field in fields for name in (field, f"{stem}.{field}")}
    if not names and len(fields) > 1:
        names = _names_in_turns(sample, limits)
        names = names if any(_file_name(name) in members for name in names) else []
    found = [members.get(_file_name(name)) for name in names]
    # Paths in other folders that end alike are other files, and so name no member.
    paths = {name: field for name, field in zip(names, found) if _file_name(name) != name.lower()}
    if all(found):
        is_ambiguous = len(set(paths.values())) < len(paths)
        return fields if is_ambiguous or not found else list(filter(None, found))
    is_exact = any(field and name.lower() in members for name, field in zip(names, found))
    if not is_exact and len(names) <= sum(len(listed(sample[field])) for field in fields):
        return fields
    held = f"only {fields}" if fields else "none. If it is a manifest's row, see files="
    raise BadData(f"it names the picture {names[found.index(None)]!r:.200}, and holds {held}")


def _names_in_turns(sample: Mapping[str, Any], limits: Limits) -> list[str]:
    try:
        conversation = conversation_in(sample, None, limits)
    except BadData:  # which is for `chat` to say
        return []
    turns = conversation.turns if conversation else []
    return [name for turn in turns for name in turn.picture_names]


def _file_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1].lower()
