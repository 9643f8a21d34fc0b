"""Which part of a picture is kept, and at what size."""

import itertools
import math
from typing import Any, NamedTuple, TypeAlias

from ...core.errors import BadData, ConfigError, check_int
from ...core.seeds import uniform
from ..containers import Pair
from .buckets import nearest_bucket

Size: TypeAlias = int | tuple[int, int]
Span: TypeAlias = tuple[int, int]  # start and length
BUCKET_FIELDS = ("bucket", "original_size", "crop_top_left")
_CROP_TRIES = 10


class Axis(NamedTuple):
    """`region` of the source is resized to `resized` pixels, of which `window` is kept."""

    region: Span
    resized: int
    window: Span

    def mirrored(self, length: int) -> "Axis":
        (start, size), (first, kept) = self.region, self.window
        return Axis(
            (length - start - size, size), self.resized, (self.resized - first - kept, kept)
        )

    def slid(self, share: float) -> "Axis":
        """With its window that share of the way along."""
        kept = self.window[1]
        return self._replace(window=(int(share * (self.resized - kept + 1)), kept))


class CropPlan(NamedTuple):
    rows: Axis
    columns: Axis

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.window[1], self.columns.window[1]


class Orientation(NamedTuple):
    """From stored to upright: first the transposition, then the flips."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False


UPRIGHT = Orientation()
EXIF_ORIENTATIONS = {
    2: Orientation(False, False, True),
    3: Orientation(False, True, True),
    4: Orientation(False, True, False),
    5: Orientation(True, False, False),
    6: Orientation(True, False, True),
    7: Orientation(True, True, True),
    8: Orientation(True, True, False),
}


class Framing(NamedTuple):
    """The settings that say what is kept of a picture."""

    size: Size | None
    crop: str
    scale: tuple[float, float]
    ratio: tuple[float, float]
    flip: float
    buckets: tuple[tuple[int, int], ...] = ()
    like: tuple[int, int] | None = None  # the size of the picture whose crop it shares
    max_pixels: int = 0

    def plan(
        self, height: int, width: int, turn: Orientation, seed: int
    ) -> tuple[CropPlan | None, Orientation]:
        """The cut of the stored picture, and how to turn the result."""
        if self.size is None and not self.buckets and not 0 < self.max_pixels < height * width:
            return None, turn
        if turn.transpose:
            height, width = width, height
        cut = self._cut(*(self.like or (height, width)), seed)
        if self.like and self.like != (height, width):
            cut = _carried_over(cut, self.like, (height, width))
        if turn != UPRIGHT:
            cut = as_stored(cut, height, width, turn)
        if self._flips(seed):
            turn = turn._replace(flip_columns=not turn.flip_columns)
        return cut, turn

    def conditioning(self, height: int, width: int, turn: Orientation, seed: int) -> dict[str, Any]:
        """The fields that tell a diffusion model how the picture came into its bucket."""
        if turn.transpose:
            height, width = width, height
        bucket, (rows, columns) = self._in_bucket(height, width, seed)
        columns = columns.mirrored(width) if self._flips(seed) else columns
        values = bucket, Pair(height, width), Pair(rows.window[0], columns.window[0])
        return dict(zip(BUCKET_FIELDS, values))

    def _cut(self, height: int, width: int, seed: int) -> CropPlan:
        out = as_pair(self.size or 0)
        if self.buckets:
            return self._in_bucket(height, width, seed)[1]
        if self.max_pixels and (self.size is None or self.crop == "fit"):
            side = longer_side(height, width, self.max_pixels)
            out = min(out[0] or side, side), min(out[1] or side, side)
            return inside(height, width, out, enlarge=False)
        if self.crop == "center":
            return center(height, width, out)
        if self.crop == "random":
            return random_region(height, width, out, self.scale, self.ratio, seed)
        return inside(height, width, out, enlarge=self.crop == "pad")

    def _in_bucket(self, height: int, width: int, seed: int) -> tuple[int, CropPlan]:
        bucket = nearest_bucket(self.buckets, height, width)
        cut = center(height, width, self.buckets[bucket])
        if self.crop == "random":
            cut = CropPlan(cut.rows.slid(uniform(seed, 100)), cut.columns.slid(uniform(seed, 101)))
        return bucket, cut

    def _flips(self, seed: int) -> bool:
        return bool(self.flip) and uniform(seed, 0) < self.flip


def _carried_over(cut: CropPlan, size: tuple[int, int], other: tuple[int, int]) -> CropPlan:
    """The same part of a picture that has the same shape and another resolution."""
    if abs(size[0] * other[1] - size[1] * other[0]) > max(*size, *other):
        raise BadData(
            f"the pictures have different shapes, {size[1]} x {size[0]} and {other[1]} x "
            f"{other[0]} once upright, so they cannot share a crop"
        )

    def scaled(axis: Axis, length: int, other_length: int) -> Axis:
        start, stop = (round(n * other_length / length) for n in itertools.accumulate(axis.region))
        start = min(start, other_length - 1)
        return axis._replace(region=(start, max(1, stop - start)))

    return CropPlan(*map(scaled, cut, size, other))


def check_size(size: Any) -> Size:
    if not isinstance(size, tuple | list):
        return check_int("size", size)
    if len(size) != 2:
        raise ConfigError(f"size must be n or (height, width), not {size!r}")
    return check_int("the height", size[0]), check_int("the width", size[1])


def check_buckets(buckets: Any) -> tuple[tuple[int, int], ...]:
    if buckets is None:
        return ()
    sizes = buckets.tolist() if hasattr(buckets, "tolist") else buckets
    if not isinstance(sizes, list | tuple) or {type(size) for size in sizes} - {list, tuple}:
        raise ConfigError(f"buckets must be a list of (height, width), not {buckets!r}")
    if not sizes:
        raise ConfigError("buckets is empty; ss.aspect_buckets(1024 * 1024) makes a list")
    return tuple(as_pair(check_size(size)) for size in sizes)


def as_pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def center(height: int, width: int, out: tuple[int, int]) -> CropPlan:
    """Covers `out` and keeps the middle, rounding as torchvision's Resize and CenterCrop do."""
    if out[0] * width >= out[1] * height:
        resized = out[0], out[0] * width // height
    else:
        resized = out[1] * height // width, out[1]
    return CropPlan(
        Axis((0, height), resized[0], (round((resized[0] - out[0]) / 2), out[0])),
        Axis((0, width), resized[1], (round((resized[1] - out[1]) / 2), out[1])),
    )


def inside(height: int, width: int, out: tuple[int, int], enlarge: bool) -> CropPlan:
    scale = min(out[0] / height, out[1] / width, math.inf if enlarge else 1)
    rows, columns = max(1, round(height * scale)), max(1, round(width * scale))
    return CropPlan(Axis((0, height), rows, (0, rows)), Axis((0, width), columns, (0, columns)))


def longer_side(height: int, width: int, most: int) -> int:
    """Of the picture once it is shrunk to at most so many pixels."""
    short, long = sorted((height, width))
    side = min(long, most, math.isqrt(most * long // short))
    while side * max(1, round(short * side / long)) > most:
        side -= 1
    return side


def random_region(
    height: int,
    width: int,
    out: tuple[int, int],
    scale: tuple[float, float],
    ratio: tuple[float, float],
    seed: int,
) -> CropPlan:
    """A share `scale` of the area, with a width over height in `ratio`."""
    for attempt in range(1, _CROP_TRIES + 1):
        area = height * width * (scale[0] + uniform(seed, 2 * attempt) * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** uniform(seed, 2 * attempt + 1)
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top = int(uniform(seed, 100) * (height - rows + 1))
            left = int(uniform(seed, 101) * (width - columns + 1))
            break
    else:
        rows = max(1, min(height, round(width / ratio[0])))
        columns = max(1, min(width, round(height * ratio[1])))
        top, left = (height - rows) // 2, (width - columns) // 2
    return CropPlan(
        Axis((top, rows), out[0], (0, out[0])), Axis((left, columns), out[1], (0, out[1]))
    )


def as_stored(cut: CropPlan, height: int, width: int, turn: Orientation) -> CropPlan:
    """Moves a cut of the upright picture onto the stored one, so that only the result is turned."""
    rows = cut.rows.mirrored(height) if turn.flip_rows else cut.rows
    columns = cut.columns.mirrored(width) if turn.flip_columns else cut.columns
    return CropPlan(columns, rows) if turn.transpose else CropPlan(rows, columns)
