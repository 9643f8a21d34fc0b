"""The `decode_audio` stage."""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ...contracts.item import Item
from ...contracts.recipe import Recipe, Stage
from ...contracts.transform import StageContext, Transform
from ...core.errors import BadData, check_choice, check_int, check_positive, is_local_fault
from ...core.limits import DEFAULT_LIMITS, Limits
from ...core.members import SOUND_FIELDS, Need, spellings
from ..codec_library import audio_decoders
from ..media import audio_fields, the_field, video_fields
from ..video.containers import cut_short
from ..video.decode import VIDEO_FILE, DecodeVideo
from .containers import examine, file_in, without_last_tags
from .libflac import unconverted_flac

_TAIL = 0.1  # seconds
_LEAD_IN = 1.0  # A lossy codec gives silence or noise until it has had some frames.


@dataclass(frozen=True, repr=False)
class DecodeAudio(Transform):
    name = "decode_audio"
    needs_samples = True
    rate: int
    channels: int = 1
    seconds: float | None = None
    start: Literal["random", "first"] = "random"
    field: str | None = None
    limits: Limits = dataclasses.field(default=DEFAULT_LIMITS, repr=False)

    def __post_init__(self) -> None:
        check_int("rate", self.rate)
        check_int("channels", self.channels)
        if self.seconds is not None:
            check_positive("seconds", self.seconds)
        check_choice("start", self.start, "random", "first")
        audio_decoders()

    @property
    def is_random(self) -> bool:
        return self.seconds is not None and self.start == "random"

    @property
    def decodes(self) -> bool:
        return True

    def joined_to(self, before: list[Stage], recipe: Recipe) -> list[Stage]:
        before = [
            dataclasses.replace(each, keeps_file=True) if isinstance(each, DecodeVideo) else each
            for each in before
        ]
        return super().joined_to(before, recipe)

    def needs(self) -> tuple[Need, ...]:
        return (Need(spellings(self.field) if self.field else SOUND_FIELDS),)

    def makes(self) -> tuple[str, ...]:
        return ("audio",)

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        files: Mapping[str, Any] = value | value.pop(VIDEO_FILE, {})
        sounds = audio_fields(files)
        field = the_field(files, self.field, sounds or video_fields(files), "sound")
        audio = self.decoded(files[field], context.seed(item) if self.is_random else 0)
        if field in sounds:  # a video stays, for `decode_video`
            del value[field]
        value["audio"] = audio
        return value

    def decoded(self, cell: Any, seed: int = 0) -> torch.Tensor:
        kind = examine(data := file_in(cell))
        data = without_last_tags(data) if kind in ("flac", "mp3", "aac") else data
        if kind == "flac" and self.seconds is None:
            samples = unconverted_flac(data, self.rate, self.channels, self.limits.audio_seconds)
            if samples is not None:
                return samples
        try:
            return self._samples(self._decoder(data, kind), data, kind, seed)
        except (RuntimeError, ValueError) as error:
            if is_local_fault(error):
                raise
            reason = str(error).rpartition(", ")[2]  # after the place in torchcodec's source
            reason = reason.partition(" This should never")[0]
            raise BadData(f"its sound is missing, damaged or cut short: {reason}") from error

    def _decoder(self, data: bytes, kind: str | None) -> Any:
        library = audio_decoders()
        if kind == "wav" and hasattr(library, "WavDecoder"):
            # FFmpeg takes 15 ms to open a WAV. This reader neither converts nor takes every kind.
            with contextlib.suppress(RuntimeError):
                about = (decoder := library.WavDecoder(data)).metadata
                is_right = (about.sample_rate, about.num_channels) == (self.rate, self.channels)
                if is_right and 0 < about.duration_seconds * self.rate < len(data):  # not piped
                    return decoder
        return library.AudioDecoder(data, sample_rate=self.rate, num_channels=self.channels)

    def _samples(self, decoder: Any, data: bytes, kind: str | None, seed: int) -> torch.Tensor:
        about, most = decoder.metadata, self.limits.audio_seconds
        stated = getattr(about, "duration_seconds", about.duration_seconds_from_header) or 0
        begin = max(0, getattr(about, "begin_stream_seconds", None) or 0)
        wanted = max(1, int((self.seconds or 0) * self.rate)) if self.seconds else None
        self._check_length(min(stated, self.seconds or stated))

        def between(start: float, seconds: float) -> Any:
            return decoder.get_samples_played_in_range(begin + start, begin + start + seconds)

        def check_end(last: Any) -> None:
            """Only a FLAC states its length exactly, and has no structure that shows a cut."""
            if kind == "flac" and last.pts_seconds + last.duration_seconds < stated - 2 / self.rate:
                raise cut_short(data, "audio")

        if wanted and (spare := int(stated * self.rate) - wanted) > 0:
            first = seed % (spare + 1)
            early = 0 if kind in ("wav", "flac") else min(first, int(_LEAD_IN * self.rate))
            heard = between((first - early) / self.rate, (early + wanted + 1) / self.rate)
            clip: torch.Tensor = heard.data[:, early:]
            if clip.shape[1] >= wanted:  # else the stated length was only a guess
                if kind == "flac":
                    check_end(between(max(0, stated - _TAIL), 2 * _TAIL))
                return clip[:, :wanted].contiguous()
        self._check_length(stated)
        check_end(whole := decoder.get_samples_played_in_range(0, begin + most + 1))
        self._check_length(whole.duration_seconds)
        if not (count := whole.data.shape[1]):
            raise BadData("it holds no sound")
        first = seed % (count - wanted + 1) if wanted and count > wanted else 0
        samples: torch.Tensor = whole.data
        return samples[:, first : first + (wanted or count)].contiguous()

    def _check_length(self, seconds: float) -> None:
        if seconds > self.limits.audio_seconds:
            what = f"the sound lasts {seconds:,.0f} seconds or more"
            raise BadData(self.limits.refusal("audio_seconds", what))
