"""What the model is shown of a sample: its picture, all its pictures, or frames of its video."""

from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from ...contracts.item import Item
from ...contracts.transform import StageContext
from ...core.errors import BadData
from ...core.members import IMAGE_FIELDS, VIDEO_FIELDS, Need, missing
from ...transforms.codec_library import video_decoders
from ...transforms.image import pillow
from ...transforms.image.finding import listed, picture_fields, pictures_of
from ...transforms.media import the_field, video_fields
from ...transforms.video.decode import DecodeVideo
from ..bounded_image import BoundedImage

SUBJECT = "__subject__"  # "video" or "images", where it is not one image


@dataclass(frozen=True, repr=False)
class ShownPictures(BoundedImage):
    """With `frames` or `all_images`, `image` is a list, and `max_pixels` bounds its sum."""

    frames: int | None = None
    all_images: bool = False

    def __post_init__(self) -> None:
        if self.frames:
            video_decoders()

    def needs(self) -> tuple[Need, ...]:
        return (Need((*IMAGE_FIELDS, *VIDEO_FIELDS)),) if self.frames else super().needs()

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        if self.frames and (videos := video_fields(value)):
            video = value.pop(the_field(value, None, videos, "video"))
            pictures, value[SUBJECT] = self._frames_of(video, self.frames), "video"
        elif self.all_images:
            fields, pictures = pictures_of(value, None, self.limits)
            if not pictures:
                raise self._with_advice(missing("image", value), value)
            value = {name: each for name, each in value.items() if name not in fields}
            value |= {SUBJECT: "images"} if len(pictures) > 1 else {}
        else:
            try:
                value = super().apply(dict(given := value), item, context)
            except BadData as error:
                raise self._with_advice(error, given) from error.__cause__
            return value | {"image": [value["image"]]} if self.frames else value
        shares = _shares(list(map(_pixels_of, pictures)), self.max_pixels)
        return value | {"image": [self.bounded(*x, item, context) for x in zip(pictures, shares)]}

    def _frames_of(self, video: Any, count: int) -> list[torch.Tensor]:
        if torch.is_tensor(video):  # as a pipeline has decoded it
            return [video[len(video) * (2 * n + 1) // (2 * count)] for n in range(count)]
        each = self.max_pixels and max(1, self.max_pixels // count)
        decode = DecodeVideo(count, start="spread", limits=self.limits, max_pixels=each)
        return list(decode.decoded(video)["video"])

    def _with_advice(self, error: BadData, sample: dict[str, Any]) -> BadData:
        if video_fields(sample):
            return BadData(f"{error}; --frames N captions a video")
        if sum(len(listed(sample[field])) for field in picture_fields(sample)) > 1:
            return BadData(f"{error}; --all-images captions them together")
        return error


def _pixels_of(picture: Any) -> int:
    if isinstance(picture, bytes):
        picture = pillow.open_header(picture)
    if isinstance(picture, Image.Image):
        return picture.width * picture.height
    return picture.numel() // 3 if torch.is_tensor(picture) else 0


def _shares(sizes: list[int], total: int) -> list[int]:
    """Equal ones, but what a small picture does not need goes to the others. 0 is no bound."""
    shares = [0] * len(sizes)
    for done, place in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__) if total else ()):
        shares[place] = max(1, min(sizes[place], total // (len(sizes) - done)))
        total -= shares[place]
    return shares
