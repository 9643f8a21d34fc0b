"""All use of CUDA streams: copies to a GPU, and their hand-over to the consumer."""

import ctypes
import functools
import warnings
from typing import Any

import torch

from .containers import map_tensors

_WORTH_SPLITTING = 8 << 20
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class SideStream:
    """The stream on which the prefetch thread copies, and runs the stages after the copy."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)
        self._callers_work: Any = None

    def enter(self) -> None:
        """Makes it the calling thread's stream."""
        torch.cuda.set_device(self.device)
        torch.cuda.set_stream(self._stream)
        if torch.version.cuda:  # and not ROCm
            _stay_out_of_captures()

    def note_callers_work(self) -> None:
        """Called in the caller's thread whenever it asks for an item."""
        self._callers_work = torch.cuda.current_stream(self.device).record_event()

    def follow_caller(self) -> None:
        """Later stages may read what the caller has yet to write, such as a model's weights."""
        self._stream.wait_event(self._callers_work)

    def mark(self) -> Any:
        """An event that follows all work so far."""
        return self._stream.record_event()

    def hand_over(self, values: list[Any], ready: Any) -> None:
        """Makes the caller's stream wait for `ready`, and keeps the memory from early reuse."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(ready)

        def claim(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.device == self.device and tensor.layout == torch.strided:
                tensor.record_stream(stream)
            return tensor

        map_tensors(values, claim)


def _stay_out_of_captures() -> None:
    """Else pinning memory in this thread would break a CUDA graph that another is capturing.

    torch sets the mode only for the thread that captures, so this asks the driver.
    """
    mode = ctypes.c_int(_RELAXED)
    if code := ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)):
        warnings.warn(
            f"the CUDA driver gave error {code} for the prefetch thread's capture mode; capture "
            'CUDA graphs with capture_error_mode="thread_local"',
            RuntimeWarning,
            stacklevel=1,
        )


def copy_to(tensor: torch.Tensor, device: torch.device, streams: int) -> torch.Tensor:
    if device.type != "cuda" or tensor.device.type != "cpu" or tensor.layout != torch.strided:
        return tensor.to(device)
    if streams == 1 or tensor.nbytes < _WORTH_SPLITTING or not tensor.is_contiguous():
        pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return pinned.to(device, non_blocking=True)
    current = torch.cuda.current_stream(device)
    result = torch.empty_like(tensor, device=device)
    helpers = _helper_streams(device, streams)
    for helper, source, target in zip(
        helpers, tensor.view(-1).chunk(streams), result.view(-1).chunk(streams)
    ):
        pinned = source.pin_memory()
        # The memory may be in use by earlier work of the stream that allocated it.
        helper.wait_stream(current)
        with torch.cuda.stream(helper):
            target.copy_(pinned, non_blocking=True)
    for helper in helpers:
        current.wait_stream(helper)
    return result


@functools.cache
def _helper_streams(device: torch.device, count: int) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(count)]
