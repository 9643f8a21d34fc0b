"""Which field of a sample is its picture."""

import functools
from typing import Any

from ...core.errors import BadData
from ...core.members import find_field, image_fields, missing
from .formats import format_of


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
