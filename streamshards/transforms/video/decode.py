"""The `decode_video` stage."""

import dataclasses
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import torch

from ...contracts.item import Item
from ...contracts.transform import StageContext, Transform
from ...core.errors import BadData, ConfigError, check_choice, check_int, check_positive
from ...core.limits import DEFAULT_LIMITS, Limits
from ...core.members import VIDEO_FIELDS, Need, spellings
from ..codec_library import video_decoders
from ..image import geometry
from ..image.pillow import check_pixels
from ..image.resize import resize_tensor
from ..media import the_field, video_fields
from .containers import examine
from .frames import CountedFrames, SeekingFrames, UnreliableTimes

VIDEO_FILE = "__video__"


@dataclass(frozen=True, repr=False)
class DecodeVideo(Transform):
    """With `keeps_file`, it leaves the file and its name in VIDEO_FILE, for the sound."""

    name = "decode_video"
    needs_samples = True
    num_frames: int
    frame_interval: int = 1
    start_interval: int = 1
    size: geometry.Size | None = None
    start: Literal["random", "first", "spread"] = "random"
    field: str | None = None
    limits: Limits = dataclasses.field(default=DEFAULT_LIMITS, repr=False)
    fps: float | None = None
    max_pixels: int = 0  # of each frame, if it has no `size`
    keeps_file: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("num_frames", "frame_interval", "start_interval"):
            check_int(name, getattr(self, name))
        check_choice("start", self.start, "random", "first", "spread")
        if self.fps is not None:
            check_positive("fps", self.fps)
        if (self.start == "spread") + (self.fps is not None) + (self.frame_interval > 1) > 1:
            raise ConfigError('start="spread", fps= and frame_interval= exclude each other')
        if self.start == "spread" and self.start_interval > 1:
            raise ConfigError('start="spread" takes the whole video, so it has no start_interval')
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
        return ("video", "frame_times") if self.fps or self.start == "spread" else ("video",)

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        data = value.pop(field := the_field(value, self.field, video_fields(value), "video"))
        value |= self.decoded(data, context.seed(item) if self.is_random else 0)
        if self.keeps_file:
            value.setdefault(VIDEO_FILE, {})[field] = data
        return value

    def decoded(self, data: Any, seed: int = 0) -> dict[str, torch.Tensor]:
        aspect, frames = examine(data), SeekingFrames(data)
        shown = _shown_size(frames.metadata, aspect)
        for height, width in ((frames.metadata.height, frames.metadata.width), shown):
            check_pixels(height, width, self.limits)
        try:
            return self._clip(frames, shown, seed)
        except UnreliableTimes as why:
            return self._clip(CountedFrames(data, why, frames.metadata.average_fps), shown, seed)

    def _clip(
        self, frames: SeekingFrames | CountedFrames, shown: tuple[int, int], seed: int
    ) -> dict[str, torch.Tensor]:
        if "frame_times" not in self.makes():
            span = (self.num_frames - 1) * self.frame_interval + 1
            first = self._first(frames.count - span + 1, seed)
            if first is None:
                raise BadData(f"the clip has {frames.count} frames, and {span} are needed")
            numbers = range(first, first + span, self.frame_interval)
            return {"video": torch.stack([self._sized(x, shown) for x in frames.at(numbers)])}
        timed = frames.shown_at(self._times(frames.count, frames.seconds, seed))
        clip, times = zip(*((self._sized(frame, shown), time) for frame, time in timed))
        return {"video": torch.stack(clip), "frame_times": torch.tensor(times)}

    def _times(self, count: int, seconds: float, seed: int) -> list[float]:
        if not count or seconds <= 0:
            raise BadData("the video has no frames")
        if not self.fps:
            return [(n + 0.5) * seconds / self.num_frames for n in range(self.num_frames)]
        span = (self.num_frames - 1) / self.fps
        # The last time may fall anywhere in the last frame.
        first = self._first(math.ceil(count * (1 - span / seconds) - 0.05), seed)
        if first is None:
            raise BadData(f"the video lasts {seconds:g} s, and more than {span:g} s are needed")
        return [first * seconds / count + n / self.fps for n in range(self.num_frames)]

    def _first(self, count: int, seed: int) -> int | None:
        """The clip's first frame, among the `count` that leave room for the rest."""
        starts = range(0, count, self.start_interval)
        return starts[seed % len(starts)] if starts else None

    def _sized(self, frame: torch.Tensor, shown: tuple[int, int]) -> torch.Tensor:
        if self.max_pixels:
            side = geometry.longer_side(*shown, self.max_pixels)
            shown = geometry.inside(*shown, (side, side), enlarge=False).shape
        rows, columns = geometry.center(*shown, geometry.as_pair(self.size or shown))
        _, height, width = frame.shape
        cut = rows._replace(region=(0, height)), columns._replace(region=(0, width))
        return resize_tensor(frame, geometry.CropPlan(*cut)).contiguous()


def _shown_size(metadata: Any, stated: Fraction | None) -> tuple[int, int]:
    """Upright, and with square pixels. As in FFmpeg, the container's aspect beats the codec's."""
    aspect = stated or getattr(metadata, "pixel_aspect_ratio", None) or 1
    if (getattr(metadata, "rotation", None) or 0) % 180:
        return max(1, round(metadata.height * aspect)), metadata.width
    return metadata.height, max(1, round(metadata.width * aspect))


def decode_every_frame(data: Any) -> None:
    """Raises if the video is not sound."""
    examine(data)
    DecodeVideo(max(1, SeekingFrames(data).count), size=1, start="spread").decoded(data)
