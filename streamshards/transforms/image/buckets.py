"""Sizes of about one area and of many shapes, and the choice of one for a picture."""

import functools
import math

from ...core.errors import ConfigError, check_int, check_positive


def aspect_buckets(area: int, step: int = 64, max_ratio: float = 4) -> list[tuple[int, int]]:
    """Sizes of about one area, from wide to tall, for `decode_image(buckets=...)`.

    Args:
        area: Each `(height, width)` comes close to so many pixels from below.
        step: Both sides are multiples of it.
        max_ratio: Neither side is more than so many times the other.

    Examples:
        >>> ss.aspect_buckets(128 * 128)
        [(64, 256), (128, 128), (256, 64)]
    """
    area, step = check_int("area", area), check_int("step", step)
    if check_positive("max_ratio", max_ratio) < 1:
        raise ConfigError(f"max_ratio must be at least 1, not {max_ratio!r}")
    if area < step * step:
        raise ConfigError(f"area counts pixels, as in 1024 * 1024, and {area} is less than step²")
    side = math.isqrt(area) // step * step
    found = {(side, side)}
    for short in range(step, side + 1, step):
        if (long := area // short // step * step) <= max_ratio * short:
            found |= {(short, long), (long, short)}
    return sorted(found, key=lambda size: size[0] / size[1])


@functools.lru_cache(4096)
def nearest_bucket(buckets: tuple[tuple[int, int], ...], height: int, width: int) -> int:
    """The one that crops least. Of several of one shape, the largest that is no enlargement."""

    def misfit(index: int) -> tuple[float, bool, int]:
        rows, columns = buckets[index]
        enlarges = rows > height or columns > width
        aspect = round(abs(math.log(rows * width / (columns * height))), 9)
        return aspect, enlarges, rows * columns * (1 if enlarges else -1)

    return min(range(len(buckets)), key=misfit)
