"""Antialiased bicubic resizing of uint8 pixels."""

import math
import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from .geometry import UPRIGHT, Axis, Cut, Turn

try:
    import cykooz_resizer

    HAS_BOX_RESIZER = True
except ImportError:  # it has wheels for x86 alone
    HAS_BOX_RESIZER = False

Pixels = NDArray[np.uint8]
_local = threading.local()
_MOST_WASTE = 8


def resize_pixels(pixels: Pixels, cut: Cut, shrunk: int = 1) -> Pixels:
    """From H x W x 4 to a 3 x h x w view, which the thread's next call overwrites.

    `pixels` are `shrunk` times smaller than the picture that `cut` speaks of.
    """
    if not HAS_BOX_RESIZER:
        return resize_tensor(torch.from_numpy(pixels).permute(2, 0, 1), cut)[:3].numpy()
    if not hasattr(_local, "resizer"):
        _local.resizer, _local.shape = cykooz_resizer.Resizer(), None
        bicubic = cykooz_resizer.ResizeAlg.convolution(cykooz_resizer.FilterType.catmull_rom)
        _local.options = cykooz_resizer.ResizeOptions(resize_alg=bicubic, use_alpha=False)
    shape = cut.rows.window[1], cut.columns.window[1], 4
    if _local.shape != shape:
        out = np.empty(shape, np.uint8)
        _local.shape, _local.image, _local.out = shape, _view(out), out.transpose(2, 0, 1)[:3]
    top, height = _box(cut.rows, shrunk, pixels.shape[0])
    left, width = _box(cut.columns, shrunk, pixels.shape[1])
    _local.options.crop_box = cykooz_resizer.CropBox(left, top, width, height)
    _local.resizer.resize_pil(_view(pixels), _local.image, _local.options)
    result: Pixels = _local.out
    return result


def resize_tensor(images: torch.Tensor, cut: Cut, as_float: bool = False) -> torch.Tensor:
    """Works on the last two axes of 3 or 4. GPUs interpolate only `as_float`."""
    rows, columns = _trimmed(cut.rows), _trimmed(cut.columns)
    images = images.narrow(-2, *rows.region).narrow(-1, *columns.region)
    if images.shape[-2:] != (rows.resized, columns.resized):
        batch = images if images.dim() == 4 else images[None]
        batch = torch.nn.functional.interpolate(
            batch.float() if as_float else batch,
            (rows.resized, columns.resized),
            mode="bicubic",
            antialias=True,
        )
        if as_float:
            batch = batch.round_().clamp_(0, 255).to(torch.uint8)
        images = batch if images.dim() == 4 else batch[0]
    return images.narrow(-2, *rows.window).narrow(-1, *columns.window)


def turned(planes: Pixels, turn: Turn) -> torch.Tensor:
    """A contiguous copy of 3 x H x W pixels, upright."""
    if turn != UPRIGHT:
        planes = planes.transpose(0, 2, 1) if turn.transpose else planes
        planes = planes[:, :: -1 if turn.flip_rows else 1, :: -1 if turn.flip_columns else 1]
    return torch.from_numpy(planes.copy())


def turned_tensor(planes: torch.Tensor, turn: Turn) -> torch.Tensor:
    planes = planes.transpose(1, 2) if turn.transpose else planes
    axes = [axis for axis, flip in ((1, turn.flip_rows), (2, turn.flip_columns)) if flip]
    return (planes.flip(axes) if axes else planes).contiguous()


def _view(pixels: Any) -> Image.Image:
    # CMYK has four channels and no alpha, and both Pillow and the resizer use it in place.
    image = Image.frombuffer("CMYK", pixels.shape[1::-1], pixels, "raw", "CMYK", 0, 1)
    image.readonly = 0
    return image


def _box(axis: Axis, shrunk: int, length: int) -> tuple[float, float]:
    (start, size), resized, (first, kept) = axis
    begin = (start + first * size / resized) / shrunk
    extent = kept * size / resized / shrunk
    return begin, extent if begin + extent <= length else length - begin - 1e-9


def _trimmed(axis: Axis) -> Axis:
    """Keeps a sliver of a picture from being enlarged whole only to be cropped."""
    (start, size), resized, (first, kept) = axis
    if resized <= _MOST_WASTE * kept:
        return axis
    scale = resized / size
    low, high = math.floor(first / scale), min(size, math.ceil((first + kept) / scale))
    length = max(kept, round((high - low) * scale))
    offset = min(max(0, round(first - low * scale)), length - kept)
    return Axis((start + low, high - low), length, (offset, kept))
