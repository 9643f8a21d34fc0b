"""Messages between a parent and its child.

They cross in anonymous shared memory, which has no name that could be left behind. Large buffers
are copied by system calls, which do not hold the GIL as pickling them would.
"""

import contextlib
import os
import pickle
import socket
import struct
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

_NUMBER = struct.Struct("<q")
_MOST_BUFFERS = 512  # for one system call
_WORTH_A_BUFFER = 8192


def uncopied(sample: Any) -> Any:
    """The sample, with large members marked to travel beside the pickle and arrive as bytes."""
    if type(sample) is not dict:
        return sample
    return {
        field: pickle.PickleBuffer(value)
        if type(value) is bytes and len(value) >= _WORTH_A_BUFFER
        else value
        for field, value in sample.items()
    }


class Mailbox:
    """One end of a slot. The socket carries a message's outline, and the memory its bytes.

    The outline is the number of buffers and then their sizes, negative for read-only ones.
    """

    def __init__(self, link: socket.socket, memory: int) -> None:
        self.link, self._memory = link, memory

    def fileno(self) -> int:
        return self.link.fileno()

    def send(self, message: Any) -> None:
        buffers: list[Any] = []
        sizes = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if len(raw) < _WORTH_A_BUFFER:
                return True
            buffers.append(raw)
            sizes.append(-len(raw) if raw.readonly else len(raw))
            return False

        pieces: list[bytes] = []
        _Pickler(SimpleNamespace(write=pieces.append), 5, buffer_callback=in_band).dump(message)
        sizes.append(sum(map(len, pieces)))
        _transfer(os.pwritev, self._memory, buffers + pieces)
        self.link.sendall(struct.pack(f"<{len(sizes) + 1}q", len(sizes), *sizes))

    def receive(self) -> Any:
        outline = b""
        while len(outline) < 8 or len(outline) < 8 + 8 * _NUMBER.unpack_from(outline)[0]:
            if not (more := self.link.recv(1 << 16)):
                raise EOFError
            outline += more
        sizes = [size for (size,) in _NUMBER.iter_unpack(outline[8:])]
        buffers = [np.empty(abs(size), np.uint8).data for size in sizes]
        _transfer(os.preadv, self._memory, buffers)
        *beside, body = (bytes(each) if size < 0 else each for each, size in zip(buffers, sizes))
        return pickle.loads(body, buffers=beside)


def _rebuild(array: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy()).view(dtype)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided and value.is_cpu:
            plain = value.detach().contiguous()
            if value.dtype == torch.bfloat16:
                plain = plain.view(torch.int16)
            with contextlib.suppress(TypeError, RuntimeError):
                return _rebuild, (plain.numpy(), value.dtype)
        return NotImplemented


def _transfer(call: Any, memory: int, buffers: list[Any]) -> None:
    offset, total = 0, sum(map(len, buffers))
    while moved := call(memory, buffers[:_MOST_BUFFERS], offset):
        if (offset := offset + moved) == total:
            return
        whole = 0
        while moved >= len(buffers[whole]):
            moved, whole = moved - len(buffers[whole]), whole + 1
        buffers = [memoryview(buffers[whole])[moved:], *buffers[whole + 1 :]]
    raise EOFError
