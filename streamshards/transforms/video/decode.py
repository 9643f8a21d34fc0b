"""The `decode_video` stage."""

import dataclasses
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

from ...contracts.item import Item
from ...contracts.transform import StageContext, Transform
from ...core.errors import BadData, check_choice, check_int
from ...core.limits import DEFAULT_LIMITS, Limits
from ...core.members import VIDEO_FIELDS, Need, fields_of, find_field, missing, spellings
from ..codec_library import video_decoders
from ..image import geometry
from ..image.pillow import check_pixels
from ..image.resize import resize_tensor
from .containers import examine, is_video
from .frames import CountedFrames, SeekingFrames, UnreliableTimes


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
        video_decoders()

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
        aspect, frames = examine(data), SeekingFrames(data)
        shown = _shown_size(frames.metadata, aspect)
        for height, width in ((frames.metadata.height, frames.metadata.width), shown):
            check_pixels(height, width, self.limits)
        seed = context.seed(item) if self.is_random else 0
        try:
            value["video"] = self._clip(frames, shown, seed)
        except UnreliableTimes as why:
            value["video"] = self._clip(CountedFrames(data, why), shown, seed)
        return value

    def _clip(
        self, frames: SeekingFrames | CountedFrames, shown: tuple[int, int], seed: int
    ) -> torch.Tensor:
        span = (self.num_frames - 1) * self.frame_interval + 1
        starts = range(0, frames.count - span + 1, self.start_interval)
        if not starts:
            raise BadData(f"the clip has {frames.count} frames, and {span} are needed")
        first = starts[seed % len(starts)]
        rows, columns = geometry.center(*shown, geometry.as_pair(self.size or shown))
        clip = []
        for frame in frames.at(range(first, first + span, self.frame_interval)):
            _, height, width = frame.shape
            cut = rows._replace(region=(0, height)), columns._replace(region=(0, width))
            clip.append(resize_tensor(frame, geometry.CropPlan(*cut)))
        return torch.stack(clip).contiguous()

    def _find(self, sample: dict[str, Any]) -> str:
        if self.field:
            found = [field] if (field := find_field(sample, self.field)) else []
        else:
            found = fields_of(sample, VIDEO_FIELDS) or [
                field for field, data in sample.items() if field == "video" or is_video(data)
            ]
        if len(found) > 1:
            raise BadData(
                f"the sample has several videos ({', '.join(found)}); pick one with field="
            )
        if not found:
            raise missing(f"field {self.field!r}" if self.field else "video", sample)
        return found[0]


def _shown_size(metadata: Any, stated: Fraction | None) -> tuple[int, int]:
    """Upright, and with square pixels. As in FFmpeg, the container's aspect beats the codec's."""
    aspect = stated or getattr(metadata, "pixel_aspect_ratio", None) or 1
    if (getattr(metadata, "rotation", None) or 0) % 180:
        return max(1, round(metadata.height * aspect)), metadata.width
    return metadata.height, max(1, round(metadata.width * aspect))
