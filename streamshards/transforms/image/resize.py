"""Antialiased bicubic resizing of uint8 pixels."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from .geometry import Axis, CropPlan, Orientation

try:
    from cykooz_resizer import FilterType, ResizeAlg, ResizeOptions, rust_lib

    _BICUBIC = ResizeOptions(
        resize_alg=ResizeAlg.convolution(FilterType.catmull_rom), use_alpha=False
    ).rust_options
    HAS_BOX_RESIZER = True
except ImportError:  # it has no wheels for Linux on Arm
    HAS_BOX_RESIZER = False

Pixels = NDArray[np.uint8]
_MOST_WASTE = 8
_OFF_THE_GRID = math.pi * 1e-7
_local = threading.local()


def planes_of(bands: Iterable[Pixels], shape: tuple[int, int], cut: CropPlan | None) -> Pixels:
    """3 x h x w pixels from the h x W x 4 bands of a picture, which are never all held."""
    height, width = shape
    if cut is None:
        planes = np.empty((3, height, width), np.uint8)
        _join(bands, planes.transpose(1, 2, 0))
        return planes
    bands = iter(bands)
    pixels = next(bands)
    if len(pixels) < height:
        bands = itertools.chain([pixels], bands)
        if (kept := cut.shape[1]) < width:
            columns = cut.columns
            bands = (resized(each, CropPlan(_whole(len(each)), columns)) for each in bands)
            cut, width = CropPlan(cut.rows, _whole(kept)), kept
        pixels = joined(bands, (height, width, 4))
    return resized(pixels, cut).transpose(2, 0, 1)[:3]


def _whole(length: int) -> Axis:
    return Axis((0, length), length, (0, length))


def joined(bands: Iterable[Pixels], shape: tuple[int, int, int]) -> Pixels:
    _join(bands, pixels := np.empty(shape, np.uint8))
    return pixels


def _join(bands: Iterable[Pixels], out: Pixels) -> None:
    top = 0
    for band in bands:
        out[top : top + len(band)] = band[..., : out.shape[2]]
        top += len(band)


def resized(pixels: Pixels, cut: CropPlan, shrunk: int = 1) -> Pixels:
    out = np.empty((*cut.shape, 4), np.uint8)
    resizer()(view(pixels, pixels.shape[:2]), view(out, cut.shape), options_for(cut, shrunk))
    return out


def resizer() -> Callable[[Any, Any, Any], None]:
    """This thread's, which takes two views and options. The library's wrapper would add time."""
    if not HAS_BOX_RESIZER:
        return _resize_with_torch
    if not hasattr(_local, "resize"):
        _local.resize = rust_lib.RustResizer().resize_pil
    resize: Callable[[Any, Any, Any], None] = _local.resize
    return resize


def view(buffer: Pixels, shape: tuple[int, ...]) -> Any:
    """The start of `buffer` as a picture of four bytes a pixel."""
    if not HAS_BOX_RESIZER:
        return np.ndarray((*shape, 4), np.uint8, buffer)
    # CMYK has four channels and no alpha, and both Pillow and the resizer use it in place.
    image = Image.frombuffer("CMYK", (shape[1], shape[0]), buffer, "raw", "CMYK", 0, 1)
    image.readonly = 0
    return rust_lib.PilImageWrapper(image)


def options_for(cut: CropPlan, shrunk: int) -> Any:
    """`shrunk` is how many times smaller the pixels are than the picture of the `cut`."""
    if not HAS_BOX_RESIZER:
        return cut
    (top, height), (left, width) = _box(cut.rows, shrunk), _box(cut.columns, shrunk)
    return _BICUBIC.set_crop_box(left, top, width, height)


def resize_tensor(images: torch.Tensor, cut: CropPlan, as_float: bool = False) -> torch.Tensor:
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


def turned(planes: NDArray[Any], turn: Orientation) -> NDArray[Any]:
    """An upright view of 3 x H x W pixels."""
    planes = planes.transpose(0, 2, 1) if turn.transpose else planes
    return planes[:, :: -1 if turn.flip_rows else 1, :: -1 if turn.flip_columns else 1]


def turned_tensor(planes: torch.Tensor, turn: Orientation) -> torch.Tensor:
    planes = planes.transpose(1, 2) if turn.transpose else planes
    axes = [axis for axis, flip in ((1, turn.flip_rows), (2, turn.flip_columns)) if flip]
    return (planes.flip(axes) if axes else planes).contiguous()


def _resize_with_torch(source: Pixels, target: Pixels, cut: CropPlan) -> None:
    planes = resize_tensor(torch.from_numpy(source).permute(2, 0, 1), cut)
    target[:] = planes.permute(1, 2, 0).numpy()


def _box(axis: Axis, shrunk: int) -> tuple[float, float]:
    (start, size), resized, (first, kept) = axis
    begin = (start + first * size / resized) / shrunk
    if size < resized * shrunk:
        # cykooz reads out of bounds if it enlarges, and its first pixel lies exactly on a source's.
        begin += _OFF_THE_GRID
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
