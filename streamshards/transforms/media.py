"""Which fields of a sample are its videos and its sounds."""

from collections.abc import Mapping
from typing import Any

from ..core.errors import BadData
from ..core.members import AUDIO_FIELDS, VIDEO_FIELDS, fields_of, find_field, missing
from .audio import containers as audio
from .image import formats
from .video import containers as video


def video_fields(sample: Mapping[str, Any]) -> list[str]:
    """By their extensions, or else as the columns of a table."""
    return fields_of(sample, VIDEO_FIELDS) or [
        field
        for field, data in sample.items()
        if data is not None and field != "audio"
        if field == "video" or _is_only_video(_first(data))
    ]


def audio_fields(sample: Mapping[str, Any]) -> list[str]:
    return fields_of(sample, AUDIO_FIELDS) or [
        field
        for field, data in sample.items()
        if (field == "audio" and data is not None) or audio.format_of(_first(data))
    ]


def extension_of(data: bytes) -> str | None:
    """Of a sound or a video."""
    return audio.format_of(data) or (video.format_of(data) if _is_only_video(data) else None)


def the_field(sample: Mapping[str, Any], named: str | None, found: list[str], what: str) -> str:
    """The one that is `named`, or else the only one that was `found`."""
    if named:
        found = [field] if (field := find_field(sample, named)) else []
    if len(found) > 1:
        raise BadData(f"the sample has several {what}s ({', '.join(found)}); pick one with field=")
    if not found:
        raise missing(f"field {named!r}" if named else what, sample)
    return found[0]


def _first(cell: Any) -> Any:
    return cell[0] if isinstance(cell, list) and cell else cell


def _is_only_video(data: Any) -> bool:
    """M4A and AVIF files are built as an MP4 is."""
    return video.is_video(data) and not audio.format_of(data) and not formats.format_of(data)
