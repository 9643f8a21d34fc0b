"""The steps of a view after its crop, for installs without the kernel."""

import math
from typing import Any

import numpy as np

from ..resize import Pixels
from .view import Looks

_GREY = np.array([77, 150, 29], np.float32) / 256


def retouch(planes: Pixels, look: Looks) -> None:
    """Changes 3 x H x W pixels in place. As in torchvision, each step ends in whole numbers."""
    *jitter, is_grey, sigma, solarizes = look.tolist()
    for step, amount in zip(jitter[:4], jitter[4:]):
        change, no_change = _JITTER[int(step)]
        if amount != no_change:
            planes[:] = change(planes.astype(np.float32), amount).clip(0, 255)
    if is_grey:
        planes[:] = _grey(planes)
    if sigma:
        planes[:] = _blurred(_blurred(planes, sigma, 1), sigma, 2) + 0.5
    if solarizes:
        np.minimum(planes, 255 - planes, out=planes)


def _grey(planes: Any) -> Any:
    return np.floor((planes * _GREY[:, None, None]).sum(0) + 0.5)


def _with_hue_shifted(planes: Any, turns: float) -> Any:
    """Hues are in units of which a turn has 6 * `span`."""
    (red, green, blue), top = planes, planes.max(0)
    span = top - planes.min(0)
    choices = green - blue, blue - red + 2 * span
    hue = np.select([red == top, green == top], choices, red - green + 4 * span) + 6 * turns * span
    distance = np.abs(np.stack([hue, hue - 2 * span, hue - 4 * span]))
    return top + 0.5 - (np.minimum(distance, np.abs(distance - 6 * span)) - span).clip(0, span)


def _blurred(planes: Any, sigma: float, axis: int) -> Any:
    radius = 3 * math.ceil(sigma)
    bell = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    lines = np.pad(planes.swapaxes(0, axis), [(radius, radius), (0, 0), (0, 0)], "reflect")
    weights, length = (bell / bell.sum()).astype(np.float32), planes.shape[axis]
    total: Any = sum(weight * lines[tap : tap + length] for tap, weight in enumerate(weights))
    return total.swapaxes(0, axis)


_JITTER = (
    (lambda planes, amount: planes * amount, 1),
    (lambda planes, amount: planes * amount + _grey(planes).mean().round() * (1 - amount), 1),
    (lambda planes, amount: planes * amount + _grey(planes) * (1 - amount), 1),
    (_with_hue_shifted, 0),
)
