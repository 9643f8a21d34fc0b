"""Decodes and resizes many JPEGs with the least Python between them.

Decoding empties the processor's caches, so Python code between two images costs several times
what it does in a loop of its own, and all of it holds the GIL.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import jpeg, resize
from .geometry import UPRIGHT, Framing, Turn
from .resize import Pixels

# Each thread has two buffers of these sizes. Only the part that it has used takes memory.
_DECODED_BYTES, _RESIZED_BYTES = 32 << 20, 16 << 20
_RESIZED_AT_ONCE = 3 << 20  # small enough to stay in the processor's cache
_REMEMBERED = 512
_local = threading.local()


class Job(NamedTuple):
    decoding: jpeg.Decoding
    options: Any
    shape: tuple[int, int]
    turn: Turn
    upright_shape: tuple[int, int]


def job_for(header: jpeg.Header, framing: Framing, fast: bool, seed: int) -> Job | None:
    """None if the picture is too large for a thread's buffers."""
    cut, turn = framing.plan(header.height, header.width, header.turn, seed)
    assert cut is not None
    decoding, shape = jpeg.decoding_for(header, cut, fast), cut.shape
    if _bytes_of(decoding.shape) > _DECODED_BYTES or _bytes_of(shape) > _RESIZED_BYTES:
        return None
    options = resize.options_for(cut, decoding.shrink)
    return Job(decoding, options, shape, turn, shape[::-1] if turn.transpose else shape)


usual_job_for = functools.lru_cache(8 * _REMEMBERED)(job_for)


def decode_all(
    payloads: Sequence[bytes], jobs: Sequence[Job]
) -> tuple[Pixels, dict[int, Exception | None]]:
    """N x 3 x H x W pixels for jobs of one upright shape, and why some of its rows are void.

    A failure of None says that Pillow should try.
    """
    bench, shape = _workbench(), jobs[0].upright_shape
    block = np.empty((len(jobs), 3, *shape), np.uint8)
    failures: dict[int, Exception | None] = {}
    size = _bytes_of(shape)
    slots = max(1, _RESIZED_AT_ONCE // size)
    source, target = bench.source, bench.target
    steps = [
        (index, data, decoding, source(decoding.shape), options, target(index % slots * size, out))
        for index, (data, (decoding, options, out, _, _)) in enumerate(zip(payloads, jobs))
    ]
    decode, decoded, resize_into = jpeg.decode, bench.decoded, resize.resizer()
    for first in range(0, len(jobs), slots):
        for index, data, decoding, whole, options, resized in steps[first : first + slots]:
            try:
                if decode(data, decoding, decoded) is None:
                    failures[index] = None
                else:
                    resize_into(whole, resized, options)
            except Exception as error:
                failures[index] = error
        bench.copy_out(jobs[first : first + slots], block[first : first + slots])
    return block, failures


def room_for(shape: tuple[int, int]) -> Pixels:
    """A buffer to decode into, which the thread's next image may overwrite."""
    size = _bytes_of(shape)
    return np.empty(size, np.uint8) if size > _DECODED_BYTES else _workbench().decoded


class _Workbench:
    """A thread's buffers, and the resizer's views of them, which are slow to make."""

    def __init__(self) -> None:
        decoded = self.decoded = np.empty(_DECODED_BYTES, np.uint8)
        resized = np.empty(_RESIZED_BYTES + 4, np.uint8)
        remembered = functools.lru_cache(_REMEMBERED)
        self.source = remembered(lambda shape: resize.view(decoded, shape))
        self.target = remembered(lambda start, shape: resize.view(resized[start:], shape))
        self._planes = remembered(functools.partial(_planes, resized))

    def copy_out(self, jobs: Sequence[Job], block: Pixels) -> None:
        if {job.turn for job in jobs} == {UPRIGHT}:
            np.copyto(block, self._planes(0, len(jobs), jobs[0].shape), "unsafe")
            return
        for slot, job in enumerate(jobs):
            (planes,) = self._planes(slot, 1, job.shape)
            np.copyto(block[slot], resize.turned(planes, job.turn), "unsafe")


def _planes(buffer: Pixels, slot: int, count: int, shape: tuple[int, int]) -> Any:
    """Words whose low bytes are the channels: NumPy narrows faster than it skips bytes."""
    size = _bytes_of(shape)
    return np.ndarray((count, 3, *shape), "<u4", buffer, slot * size, (size, 1, 4 * shape[1], 4))


def _workbench() -> _Workbench:
    bench: _Workbench | None = getattr(_local, "bench", None)
    if bench is None:
        bench = _local.bench = _Workbench()
    return bench


def _bytes_of(shape: tuple[int, int]) -> int:
    return 4 * shape[0] * shape[1]
