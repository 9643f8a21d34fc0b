"""A picture's perceptual hash: the signs of its 64 coarsest cosines, in grey."""

import dataclasses
import hashlib
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
import torch
from PIL import Image

from ...contracts.item import Item
from ...contracts.transform import StageContext, Transform
from ...core.limits import Limits
from ...core.members import IMAGE_FIELDS, Need, only_picture
from ...transforms.encoding import as_picture
from ...transforms.image import jpeg, pillow
from ...transforms.image.budget import room_for
from ...transforms.image.decode import DecodeImage
from ...transforms.image.finding import image_field
from ...transforms.image.resize import turned
from ...transforms.image.several import decoded_apart

VERSION = 1  # stored hashes of another version cannot be compared
_SIDE = 64
# In whole numbers, so that every machine gives the same signs.
_COSINES = np.rint(256 * np.cos(np.outer(range(9), np.arange(0.5, _SIDE)) * np.pi / _SIDE))
_COARSEST = tuple(
    np.transpose(sorted(itertools.product(range(9), range(9)), key=lambda at: np.hypot(*at))[1:65])
)
_ONE_LEVEL = (128 * _SIDE) ** 2  # what a wave of one grey level gives
# A picture is nearly blank if so much of it is so near to one grey, or if so few of its cosines
# stand out from nothing.
_BLANK_SHARE, _SAME_GREY, _FEWEST_SIGNS = 0.8, 3, 24


class PictureHash(NamedTuple):
    """The `hash` of one that `is_blank` is that of its exact pixels, and has no near ones."""

    key: str
    hash: int
    is_blank: bool
    pixels: int


@dataclass(frozen=True, repr=False)
class HashPicture(Transform):
    name = "hash"
    needs_samples = True
    limits: Limits = dataclasses.field(repr=False)

    def needs(self) -> tuple[Need, ...]:
        return (Need(IMAGE_FIELDS),)

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        given, picture = only_picture(value[image_field(value, None)]), None
        if (found := self._from_a_reduced_jpeg(given)) is None:
            picture = self._decoded(given, item, context)
            grey = picture.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
            found = np.asarray(grey), picture.width * picture.height
        thumbnail, pixels = found
        if (signs := _signs_of(thumbnail)) is not None:
            return PictureHash(str(item.key), signs, False, pixels)
        pictures = [picture or self._decoded(given, item, context)]
        if picture:  # on black too, where a white logo on transparency shows
            pictures += [x for x in [self._decoded(given, item, context, 0)] if x != picture]
        exact = int.from_bytes(hashlib.sha256(b"".join(map(_content_of, pictures))).digest()[:8])
        return PictureHash(str(item.key), exact, True, pixels)

    def _from_a_reduced_jpeg(self, data: Any) -> tuple[Any, int] | None:
        """None for anything unusual or damaged, which `decode_image` then judges."""
        if not isinstance(data, bytes) or not (header := jpeg.read_header(data, exif=True)):
            return None
        height, width = header[:2]
        pillow.check_pixels(height, width, self.limits)
        shrink = next((n for n in (8, 4, 2) if min(height, width) >= n * _SIDE), 1)
        rows, columns = (-(-side // shrink) if shrink > 1 else 0 for side in (height, width))
        try:
            with room_for(height * width):
                grey = simplejpeg.decode_jpeg(data, "GRAY", min_height=rows, min_width=columns)
        except ValueError:
            return None
        box = 0, 0, width / shrink, height / shrink
        small = Image.fromarray(grey[..., 0]).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, box)
        return turned(np.asarray(small)[np.newaxis], header.turn)[0], height * width

    def _decoded(self, given: Any, item: Item, context: StageContext, ground: int = 255) -> Any:
        if not isinstance(given, Image.Image | torch.Tensor):
            decode = DecodeImage(field="image", background=(ground,) * 3, limits=self.limits)
            given = decoded_apart(decode, given, item, context)
        return (given if isinstance(given, Image.Image) else as_picture(given)).convert("RGB")


def _signs_of(thumbnail: Any) -> int | None:
    """None if it is nearly blank: such pictures have near hashes, however they differ."""
    greys = np.bincount(thumbnail.ravel(), minlength=256)
    if np.convolve(greys, np.ones(2 * _SAME_GREY + 1)).max() >= _BLANK_SHARE * _SIDE**2:
        return None
    cosines = (_COSINES @ thumbnail @ _COSINES.T)[_COARSEST]
    sizes = np.abs(cosines)
    if np.count_nonzero(sizes > _ONE_LEVEL / 16) < _FEWEST_SIGNS:
        return None
    # Just above zero, where the cosines of a symmetric picture lie.
    return int.from_bytes(np.packbits(cosines > sizes.sum() / 4096).tobytes())


def _content_of(picture: Image.Image) -> bytes:
    """Pictures of one plain colour are the same at any size."""
    if colours := picture.getcolors(1):
        return ascii(colours[0][1]).encode()
    return ascii(picture.size).encode() + picture.tobytes()
