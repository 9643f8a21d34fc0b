"""The `decode_video` stage."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from ..contracts.item import Item
from ..contracts.transform import StageContext, Transform
from ..core.errors import BadData, ConfigError, check_choice, check_int, import_extra
from ..core.limits import DEFAULT_LIMITS, Limits
from ..core.members import VIDEO_FIELDS, Need, fields_of, find_field, missing, spellings
from ..io.text import refuse_lfs_pointer
from .image import geometry
from .image.pillow import check_pixels
from .image.resize import resize_tensor

_FRAMES_AT_ONCE = 8


@dataclass(frozen=True, repr=False)
class DecodeVideo(Transform):
    name = "decode_video"
    needs_samples = True
    num_frames: int
    frame_interval: int = 1
    start_interval: int = 1
    size: geometry.Size | None = None
    start: str = "random"
    field: str | None = None
    limits: Limits = dataclasses.field(default=DEFAULT_LIMITS, repr=False)

    def __post_init__(self) -> None:
        for name in ("num_frames", "frame_interval", "start_interval"):
            check_int(name, getattr(self, name))
        check_choice("start", self.start, "random", "first")
        try:
            import_extra("torchcodec.decoders", "video")
        except (RuntimeError, OSError) as error:
            raise ConfigError(f"torchcodec cannot load FFmpeg's libraries: {error}") from error

    @property
    def is_random(self) -> bool:
        return self.start == "random"

    @property
    def decodes(self) -> bool:
        return True

    def needs(self) -> tuple[Need, ...]:
        return (Need(spellings(self.field) if self.field else VIDEO_FIELDS),)

    def makes(self) -> tuple[str, ...]:
        return ("video",)

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        data = value.pop(self._find(value))
        # FFmpeg would follow a playlist to other files and hosts.
        if not _is_video(data):
            refuse_lfs_pointer(data)
            raise BadData(f"it is no MP4, MOV, Matroska, WebM or AVI file: {repr(data)[:40]}")
        decoder = import_extra("torchcodec.decoders", "video").VideoDecoder(data)
        height, width = decoder.metadata.height, decoder.metadata.width
        check_pixels(height, width, self.limits)
        span = (self.num_frames - 1) * self.frame_interval + 1
        starts = range(0, len(decoder) - span + 1, self.start_interval)
        if not starts:
            raise BadData(f"the clip has {len(decoder)} frames, and {span} are needed")
        first = starts[context.seed(item) % len(starts)] if self.is_random else 0
        wanted = range(first, first + span, self.frame_interval)
        out = geometry.as_pair(self.size) if self.size else None
        parts = []
        for at in range(0, len(wanted), _FRAMES_AT_ONCE):
            frames = decoder.get_frames_at(list(wanted[at : at + _FRAMES_AT_ONCE])).data
            if out:
                frames = resize_tensor(
                    frames, geometry.center(frames.shape[2], frames.shape[3], out)
                )
            parts.append(frames)
        value["video"] = torch.cat(parts).contiguous()
        return value

    def _find(self, sample: dict[str, Any]) -> str:
        if self.field:
            found = [field] if (field := find_field(sample, self.field)) else []
        else:
            found = fields_of(sample, VIDEO_FIELDS) or [
                field for field, data in sample.items() if field == "video" or _is_video(data)
            ]
        if len(found) > 1:
            raise BadData(
                f"the sample has several videos ({', '.join(found)}); pick one with field="
            )
        if not found:
            raise missing(f"field {self.field!r}" if self.field else "video", sample)
        return found[0]


def _is_video(data: Any) -> bool:
    return isinstance(data, bytes) and (
        data[4:8] in (b"ftyp", b"moov", b"mdat", b"free", b"wide")
        or data.startswith(b"\x1a\x45\xdf\xa3")
        or (data.startswith(b"RIFF") and data[8:12] == b"AVI ")
    )
