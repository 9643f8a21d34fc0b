"""The settings of one view, and what is drawn for it."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ....core.errors import ConfigError
from ....core.seeds import uniform
from ..geometry import Framing, Size, as_pair, check_size

Range: TypeAlias = tuple[float, float]
# For each view, as the kernel's `Look`: jitter's four parts in their order, the amount of each,
# whether it is grey, the blur's sigma or 0, and whether it is solarized.
Looks: TypeAlias = NDArray[np.float32]
_MOST_FACTOR = _MOST_SIGMA = 64  # as the kernel has room for
_CHANCES = ("jitter", "grayscale", "blur", "solarize")
_NO_CHANGE = {"brightness": 1.0, "contrast": 1.0, "saturation": 1.0, "hue": 0.0}
_COUNTERS = np.arange(200, 213, dtype=np.uint64)  # the crop has the lower ones


@dataclass(frozen=True)
class View:
    """One augmented crop, for `pipeline.decode_views`.

    A bicubic random resized crop comes first, and then the steps from `flip` on, in this order.
    Each means what it does in torchvision, agrees with it to 40 dB, and draws from its
    distribution.

    Args:
        size: `n` or `(height, width)`.
        scale: The range of the crop's share of the picture's area.
        ratio: The range of the crop's width over its height.
        flip: The chance of a flip from left to right.
        jitter: The chance of colour jitter, whose four parts come in a random order.
        brightness: The range of the factor, or `x` for 1 - x to 1 + x. At most 64.
        contrast: The same.
        saturation: The same.
        hue: The range of the shift in turns, or `x` for -x to x. At most 0.5.
        grayscale: The chance of three equal channels.
        blur: The chance of a Gaussian blur, which reaches 3 sigma and reflects at the edges.
        sigma: The range of the blur's sigma in pixels, or one number. At most 64.
        solarize: The chance that values of 128 and more are inverted.

    Examples:
        >>> view = ss.View(64, scale=(0.32, 1), flip=0.5, jitter=0.8, grayscale=0.2, blur=0.5)
        >>> next(iter(ss.shards("data/").decode_views({"pair": [view] * 2})))["pair"].shape
        torch.Size([2, 3, 64, 64])
    """

    size: Size
    _: KW_ONLY
    scale: Range = (0.08, 1.0)
    ratio: Range = (3 / 4, 4 / 3)
    flip: float = 0
    jitter: float = 0
    brightness: float | Range = 0.4
    contrast: float | Range = 0.4
    saturation: float | Range = 0.2
    hue: float | Range = 0.1
    grayscale: float = 0
    blur: float = 0
    sigma: float | Range = (0.1, 2.0)
    solarize: float = 0

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {"size": check_size(self.size)}
        for name in ("flip", *_CHANCES):
            # As in `decode_image`, flip=True is an even chance.
            chance = 0.5 if name == "flip" and self.flip is True else getattr(self, name)
            if not isinstance(chance, numbers.Real) or not 0 <= float(chance) <= 1:
                raise ConfigError(f"{name} must be a probability, not {chance!r}")
            checked[name] = float(chance)
        for name, middle in _NO_CHANGE.items():
            bounds, given = (0, _MOST_FACTOR) if middle else (-0.5, 0.5), getattr(self, name)
            if isinstance(given, numbers.Real):
                low = middle - float(given)
                given = max(low, 0) if middle else low, middle + float(given)
            checked[name] = _range(name, given, getattr(self, name), *bounds)
        sigma = (self.sigma,) * 2 if isinstance(self.sigma, numbers.Real) else self.sigma
        checked["sigma"] = _range("sigma", sigma, self.sigma, 1e-6, _MOST_SIGMA)
        for name in ("scale", "ratio"):
            checked[name] = _range(name, getattr(self, name), getattr(self, name), 1e-6, 1e6)
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def _range(name: str, ends: Any, given: Any, least: float, most: float) -> Range:
    is_a_pair = isinstance(ends, Sequence) and len(ends) == 2
    if is_a_pair and all(isinstance(end, numbers.Real) and math.isfinite(end) for end in ends):
        low, high = map(float, ends)
        if least <= low <= high <= most:
            return low, high
    raise ConfigError(f"{name} must give a range (low, high) from {least} to {most}, not {given!r}")


def framing_of(view: View) -> Framing:
    return Framing(as_pair(view.size), "random", view.scale, view.ratio, view.flip)


class LookDrawer:
    """Draws all but the crop for many pictures at once, with or without the kernel."""

    def __init__(self, views: Sequence[View], salts: Sequence[int]) -> None:
        self._salts = np.array(salts, np.uint64)
        self._chances = np.array([[getattr(view, name) for name in _CHANCES] for view in views])
        ranges = [[getattr(view, name) for name in (*_NO_CHANGE, "sigma")] for view in views]
        self._lows, self._highs = np.moveaxis(np.array(ranges), -1, 0)

    def draw(self, seeds: Sequence[int]) -> Looks:
        """Pictures x views x the numbers of a look."""
        own: Any = np.array(seeds, np.uint64)[:, None] ^ self._salts
        draws: Any = uniform(own[..., None], _COUNTERS)  # type: ignore[arg-type]
        jitters, is_grey, blurs, solarizes = np.split(draws[..., :4] < self._chances, 4, -1)
        values = self._lows + draws[..., 4:9] * (self._highs - self._lows)
        order = draws[..., 9:].argsort()
        amounts = np.where(jitters, values[..., :4], list(_NO_CHANGE.values()))
        in_order = np.take_along_axis(amounts, order, -1)
        parts = order, in_order, is_grey, blurs * values[..., 4:], solarizes
        return np.concatenate(parts, -1, dtype=np.float32)
