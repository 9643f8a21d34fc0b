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
    from cykooz_resizer import FilterType, ResizeAlg, ResizeOptions, rust_lib

    _BICUBIC = ResizeOptions(
        resize_alg=ResizeAlg.convolution(FilterType.catmull_rom), use_alpha=False
    ).rust_options
    HAS_BOX_RESIZER = True
except ImportError:  # it has no wheels for Linux on Arm
    HAS_BOX_RESIZER = False

Pixels = NDArray[np.uint8]
_local = threading.local()
_MOST_WASTE = 8


class Resizing:
    """A cut, made ready for pixels that are `shrunk` times smaller than its picture."""

    __slots__ = ("_cut", "_options", "_shape")

    def __init__(self, cut: Cut, shrunk: int) -> None:
        self._cut, self._shape = cut, (cut.rows.window[1], cut.columns.window[1], 4)
        if HAS_BOX_RESIZER:
            (top, height), (left, width) = _box(cut.rows, shrunk), _box(cut.columns, shrunk)
            self._options = _BICUBIC.set_crop_box(left, top, width, height)

    def __call__(self, pixels: Pixels) -> Pixels:
        """From H x W x 4 to a 3 x h x w view, which the thread's next call overwrites."""
        if not HAS_BOX_RESIZER:
            return resize_tensor(torch.from_numpy(pixels).permute(2, 0, 1), self._cut)[:3].numpy()
        target = getattr(_local, "target", None)
        if target is None or target.shape != self._shape:
            target = _local.target = _Target(self._shape)
        target.resize(_view(pixels), target.view, self._options)
        return target.planes


class _Target:
    """A thread's resizer and output. The library's Python wrapper would only add time."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        out = np.empty(shape, np.uint8)
        self.shape, self.view, self.planes = shape, _view(out), out.transpose(2, 0, 1)[:3]
        self.resize = rust_lib.RustResizer().resize_pil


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


def turned(planes: Pixels, turn: Turn) -> Pixels:
    """A contiguous copy of 3 x H x W pixels, upright."""
    if turn != UPRIGHT:
        planes = planes.transpose(0, 2, 1) if turn.transpose else planes
        planes = planes[:, :: -1 if turn.flip_rows else 1, :: -1 if turn.flip_columns else 1]
    return planes.copy()


def turned_tensor(planes: torch.Tensor, turn: Turn) -> torch.Tensor:
    planes = planes.transpose(1, 2) if turn.transpose else planes
    axes = [axis for axis, flip in ((1, turn.flip_rows), (2, turn.flip_columns)) if flip]
    return (planes.flip(axes) if axes else planes).contiguous()


def _view(pixels: Any) -> Any:
    # CMYK has four channels and no alpha, and both Pillow and the resizer use it in place.
    image = Image.frombuffer("CMYK", pixels.shape[1::-1], pixels, "raw", "CMYK", 0, 1)
    image.readonly = 0
    return rust_lib.PilImageWrapper(image)


def _box(axis: Axis, shrunk: int) -> tuple[float, float]:
    (start, size), resized, (first, kept) = axis
    begin = (start + first * size / resized) / shrunk
    extent, end = kept * size / resized / shrunk, (start + size) / shrunk
    # Rounding must not carry the box past the picture's edge.
    return begin, extent if begin + extent <= end else end - begin - 1e-9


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
