"""Makes what `preview` shows of a sample: thumbnails, frames of videos, and sounds to play."""

import base64
from dataclasses import dataclass
from typing import Any

from ..api.pipeline import Pipeline
from ..contracts.item import Item
from ..contracts.transform import StageContext, Transform
from ..core.errors import import_extra
from ..transforms.audio.decode import DecodeAudio
from ..transforms.image.decode import DecodeImage
from ..transforms.image.pillow import picture_of
from ..transforms.image.several import DecodeImages
from ..transforms.text.alt_text import AltText
from ..transforms.video.decode import DecodeVideo
from .preview_page import FRAMES, SECONDS, SOUNDS, thumbnail
from .sample_parts import PARTS, ByKind

_FRAMES_OF_A_VIDEO, _RATE, _BIT_RATE = 4, 22_050, 48_000


def shown(pipeline: Pipeline, alt_field: str | None) -> Pipeline:
    text = AltText(alt_field, "empty")
    of_pairs = DecodeImage(transform=thumbnail), text
    of_others = DecodeImages(transform=thumbnail, out=("image",)), _Media(), text
    return pipeline._then(ByKind(of_pairs, of_others, alt_field is None, takes_several=True))


@dataclass(frozen=True, repr=False)
class _Media(Transform):
    name = "decode"

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        parts = value[PARTS]
        value[FRAMES] = [frame for video in parts.videos for frame in _frames(video)]
        value[SOUNDS] = list(map(_as_mp3, parts.sounds))
        return value


def _frames(video: bytes) -> list[tuple[float, tuple[str, int, int]]]:
    clip = DecodeVideo(_FRAMES_OF_A_VIDEO, start="spread").decoded(video)
    pictures = (thumbnail(picture_of(frame.numpy())) for frame in clip["video"])
    return list(zip(clip["frame_times"].tolist(), pictures))


def _as_mp3(sound: Any) -> str:
    """Its start. Every browser plays that, and no byte of the sample's own is on the page."""
    samples = DecodeAudio(_RATE, seconds=SECONDS, start="first").decoded(sound)
    encoder = import_extra("torchcodec.encoders", "audio").AudioEncoder(samples, sample_rate=_RATE)
    return base64.b64encode(encoder.to_tensor("mp3", bit_rate=_BIT_RATE).numpy()).decode()
