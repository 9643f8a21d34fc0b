"""Decodes and resizes many JPEGs with the least Python between them.

Decoding empties the processor's caches, so Python code between two images costs several times
what it does in a loop of its own, and all of it holds the GIL.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import jpeg, native, resize
from .geometry import UPRIGHT, CropPlan, Framing, Orientation, as_pair
from .resize import Pixels

# Each thread has two buffers of these sizes. Only the part that it has used takes memory.
_DECODED_BYTES, _RESIZED_BYTES = 32 << 20, 16 << 20
_RESIZED_AT_ONCE = 3 << 20  # small enough to stay in the processor's cache
_REMEMBERED = 512
_local = threading.local()


class JpegPlan(NamedTuple):
    """`packed` is for the kernel. Without it, `options` are for the resizer, if there is a `cut`.

    A crop that the kernel has drawn is in `packed` alone, until `unpacked` is called.
    """

    decoding: jpeg.Decoding
    options: Any
    shape: tuple[int, int]
    turn: Orientation
    upright_shape: tuple[int, int]
    cut: CropPlan | None
    pixels: int
    packed: bytes | None
    header: jpeg.Header
    fast: bool

    def unpacked(self) -> "JpegPlan":
        """For the libraries."""
        cut, turn = native.unpacked_cut(self.packed) if self.packed else (self.cut, self.turn)
        return _plan(self.header, cut, turn, self.fast, False)


def drawn_plan_for(header: jpeg.Header, framing: Framing, fast: bool, seed: int) -> JpegPlan:
    """`plan_for` a plain random crop, in a third of the time under the GIL."""
    shape = as_pair(framing.size or 0)
    if not native.IS_BUILT or min(header.height, header.width) <= max(shape):
        return plan_for(header, framing, fast, seed)
    cut, spare = native.draw_cuts(header, native.packed_framing(framing), seed)
    decoding = jpeg.decoding_for(header, spare, fast)
    packed, pixels = (
        native.packed_decoding(header, decoding) + cut,
        jpeg.pixels_held(header, decoding),
    )
    return JpegPlan(decoding, None, shape, UPRIGHT, shape, None, pixels, packed, header, fast)


def plan_for(header: jpeg.Header, framing: Framing, fast: bool, seed: int) -> JpegPlan:
    cut, turn = framing.plan(header.height, header.width, header.turn, seed)
    return _plan(header, cut, turn, fast, native.IS_BUILT)


def _plan(
    header: jpeg.Header, cut: CropPlan | None, turn: Orientation, fast: bool, for_kernel: bool
) -> JpegPlan:
    spare = jpeg.spare_of(cut) if for_kernel or resize.HAS_BOX_RESIZER else 0
    decoding = jpeg.decoding_for(header, spare, fast)
    packed = native.packed_plan(header, cut, turn, decoding) if for_kernel and cut else None
    if for_kernel and not packed:
        return _plan(header, cut, turn, fast, False)
    shape = cut.shape if cut else decoding.shape
    options = resize.options_for(cut, decoding.shrink) if cut and not packed else None
    upright = shape[::-1] if turn.transpose else shape
    pixels = jpeg.pixels_held(header, decoding)
    return JpegPlan(decoding, options, shape, turn, upright, cut, pixels, packed, header, fast)


usual_plan_for = functools.lru_cache(8 * _REMEMBERED)(plan_for)


def decode_all(
    payloads: Sequence[bytes], plans: Sequence[JpegPlan]
) -> tuple[Pixels, dict[int, Exception | None]]:
    """N x 3 x H x W pixels for plans of one upright shape, and why some of its rows are void.

    A failure of None says that Pillow should try.
    """
    if not any(plan.packed for plan in plans):
        return _decode_with_libraries(payloads, plans)
    block = np.empty((len(plans), 3, *plans[0].upright_shape), np.uint8)
    left = _decode_natively(payloads, plans, block)
    if not left:
        return block, {}
    again = [plans[index].unpacked() for index in left]
    block[left], failures = _decode_with_libraries([payloads[index] for index in left], again)
    return block, {left[index]: failure for index, failure in failures.items()}


def _decode_natively(
    payloads: Sequence[bytes], plans: Sequence[JpegPlan], block: Pixels
) -> list[int]:
    """Returns the pictures that are left for the libraries."""
    # The kernel declines empty bytes, whatever their plan.
    stand_in = next(plan.packed for plan in plans if plan.packed)
    given = [
        (jpeg.without_the_lowest_bit(data) if plan.decoding.drops_a_bit else data)
        if plan.packed
        else b""
        for data, plan in zip(payloads, plans)
    ]
    return native.decode_into(given, [plan.packed or stand_in for plan in plans], block)


def _decode_with_libraries(
    payloads: Sequence[bytes], plans: Sequence[JpegPlan]
) -> tuple[Pixels, dict[int, Exception | None]]:
    shape, resizes = plans[0].upright_shape, plans[0].cut is not None
    size = _bytes_of(shape)
    bench = _workbench(
        max(_bytes_of(plan.decoding.shape) for plan in plans) if resizes else 0, size
    )
    block = np.empty((len(plans), 3, *shape), np.uint8)
    failures: dict[int, Exception | None] = {}
    slots = max(1, _RESIZED_AT_ONCE // size) if resizes else 1
    source, target = bench.source, bench.target
    steps = [
        (index, data, decoding, source(decoding.shape), options, target(index % slots * size, out))
        if resizes
        else (index, data, decoding, None, None, None)
        for index, (data, (decoding, options, out, *_)) in enumerate(zip(payloads, plans))
    ]
    decode, resize_into = jpeg.decode, resize.resizer()
    decoded = bench.decoded if resizes else bench.resized
    for first in range(0, len(plans), slots):
        for index, data, decoding, whole, options, resized in steps[first : first + slots]:
            try:
                if decode(data, decoding, decoded) is None:
                    failures[index] = None
                elif resizes:
                    resize_into(whole, resized, options)
            except Exception as error:
                failures[index] = error
        bench.copy_out(plans[first : first + slots], block[first : first + slots])
    return block, failures


class _Workbench:
    """A thread's buffers, and the resizer's views of them, which are slow to make."""

    def __init__(self, decoded_bytes: int, resized_bytes: int) -> None:
        decoded = self.decoded = np.empty(decoded_bytes, np.uint8)
        resized = self.resized = np.empty(resized_bytes + 4, np.uint8)
        remembered = functools.lru_cache(_REMEMBERED)
        self.source = remembered(lambda shape: resize.view(decoded, shape))
        self.target = remembered(lambda start, shape: resize.view(resized[start:], shape))
        self._planes = remembered(functools.partial(_planes, resized))

    def copy_out(self, plans: Sequence[JpegPlan], block: Pixels) -> None:
        if {plan.turn for plan in plans} == {UPRIGHT}:
            np.copyto(block, self._planes(0, len(plans), plans[0].shape), "unsafe")
            return
        for slot, plan in enumerate(plans):
            (planes,) = self._planes(slot, 1, plan.shape)
            np.copyto(block[slot], resize.turned(planes, plan.turn), "unsafe")


def _planes(buffer: Pixels, slot: int, count: int, shape: tuple[int, int]) -> Any:
    """Words whose low bytes are the channels: NumPy narrows faster than it skips bytes."""
    size = _bytes_of(shape)
    return np.ndarray((count, 3, *shape), "<u4", buffer, slot * size, (size, 1, 4 * shape[1], 4))


def _workbench(decoded_bytes: int, resized_bytes: int) -> _Workbench:
    """This thread's, or one for a single use if the pictures are too large to keep room for."""
    if decoded_bytes > _DECODED_BYTES or resized_bytes > _RESIZED_BYTES:
        return _Workbench(decoded_bytes, max(resized_bytes, _RESIZED_AT_ONCE))
    bench: _Workbench | None = getattr(_local, "bench", None)
    if bench is None:
        bench = _local.bench = _Workbench(_DECODED_BYTES, _RESIZED_BYTES)
    return bench


def _bytes_of(shape: tuple[int, int]) -> int:
    return 4 * shape[0] * shape[1]
