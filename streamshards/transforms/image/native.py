"""The native kernel, if it was built: one call takes a chunk of JPEGs to their rows of a batch."""

import struct
from collections.abc import Sequence

from .geometry import CropPlan, Orientation
from .jpeg import Decoding, Header
from .resize import HAS_BOX_RESIZER, Pixels

try:
    from . import _kernel

    IS_BUILT = True
except ImportError:
    IS_BUILT = False

_PACK = struct.Struct("17i").pack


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
    shortcuts = decoding.shrink, decoding.drops_a_bit
    return _PACK(*header[:2], *shortcuts, *region, height, *window, *span, width, *kept, *turn)


def decode_into(payloads: Sequence[bytes], plans: Sequence[bytes], block: Pixels) -> list[int]:
    """Returns the pictures that it declines, since they are unusual or damaged."""
    done = _kernel.decode(tuple(payloads), b"".join(plans), block)
    return [index for index, is_done in enumerate(done) if not is_done] if 0 in done else []
