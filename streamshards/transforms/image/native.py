"""The native kernel, if it was built: one call takes a chunk of JPEGs to their rows of a batch."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from .geometry import Axis, CropPlan, Framing, Orientation, as_pair
from .jpeg import SHORTEST_SIDE, Decoding, Header
from .resize import HAS_BOX_RESIZER, Pixels

try:
    from . import _kernel

    # In a checkout, a kernel may be left from before a change of its arguments.
    IS_BUILT = hasattr(_kernel, "draw")
except ImportError:
    IS_BUILT = False

_DECODING, _CUT, _FRAMING = struct.Struct("5i"), struct.Struct("13i"), struct.Struct("5dQ2i")
_ONE_PIXEL = _CUT.pack(*(0, 2, 1, 0, 1) * 2, 0, 0, 0)


def path_in_use() -> str:
    if IS_BUILT:
        return f"the native kernel, with {_kernel.INSTRUCTIONS}"
    return f"simplejpeg and {'cykooz.resizer' if HAS_BOX_RESIZER else 'torch'}, with no kernel"


def packed_plan(
    header: Header, cut: CropPlan, turn: Orientation, decoding: Decoding
) -> bytes | None:
    """None if it is only cropped or is smaller than its result: the libraries are more exact."""
    (region, height, window), (span, width, kept) = cut
    if (region[1] == height and span[1] == width) or header.height < height or header.width < width:
        return None
    packed = _CUT.pack(*region, height, *window, *span, width, *kept, *turn)
    return packed_decoding(header, decoding) + packed


def packed_decoding(header: Header, decoding: Decoding) -> bytes:
    shortcuts = decoding.shrink, decoding.drops_a_bit, decoding.stops_early
    return _DECODING.pack(header.height, header.width, *shortcuts)


@functools.lru_cache(256)
def packed_framing(framing: Framing, salt: int = 0) -> bytes:
    size = as_pair(framing.size or 0)
    return _FRAMING.pack(*framing.scale, *framing.ratio, framing.flip, salt, *size)


def draw_cuts(header: Header, framings: bytes, seed: int) -> tuple[bytes, float]:
    """The random crops that `Framing.plan` gives, packed, and their least `jpeg.spare_of`."""
    cuts, spare, shortest = _kernel.draw(header.height, header.width, header.turn, framings, seed)
    return cuts, spare if shortest >= SHORTEST_SIDE else 0


def unpacked_cut(plan: bytes) -> tuple[CropPlan, Orientation]:
    """The last cut of a packed plan."""
    numbers = _CUT.unpack_from(plan, -_CUT.size)
    axes = (Axis(numbers[n : n + 2], numbers[n + 2], numbers[n + 3 : n + 5]) for n in (0, 5))
    return CropPlan(*axes), Orientation(*map(bool, numbers[10:]))


def decode_into(
    payloads: Sequence[bytes], plans: Sequence[bytes], block: Pixels, places: Any = None
) -> list[int]:
    """Returns the pictures that it declines, since they are unusual or damaged.

    `places` says for each picture and cut where in the `block` its result begins.
    """
    done = _kernel.decode(tuple(payloads), b"".join(plans), block, False, places)
    return [index for index, is_done in enumerate(done) if not is_done] if 0 in done else []


def finds_no_flaw(data: bytes, header: Header) -> bool:
    """Reads all of a JPEG, for one pixel of it. False also for a sound one that it declines."""
    plan = packed_decoding(header, Decoding(header[:2])) + _ONE_PIXEL
    return IS_BUILT and min(header[:2]) > 1 and all(_kernel.decode((data,), plan, bytearray(3)))


def retouch(block: Pixels, looks: Any) -> None:
    height, width = block.shape[-2:]
    _kernel.retouch(block, height, width, np.ascontiguousarray(looks))
