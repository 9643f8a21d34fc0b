"""Bounds the pixels that the threads of a process decode at once."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator

_PIXELS = 1 << 28  # 1 GiB. A larger picture is decoded alone.
_WORTH_A_TRIM = 1 << 26


class _Budget:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._in_use = 0
        self._freed = threading.Condition()
        self._turn = threading.Lock()  # so that small pictures cannot starve a large one

    @contextlib.contextmanager
    def room_for(self, pixels: int) -> Iterator[None]:
        with self._turn, self._freed:
            self._freed.wait_for(lambda: not self._in_use or self._in_use + pixels <= _PIXELS)
            self._in_use += pixels
        try:
            yield
        finally:
            if pixels >= _WORTH_A_TRIM:
                _give_back_memory()
            with self._freed:
                self._in_use -= pixels
                self._freed.notify()


def _give_back_memory() -> None:
    """glibc keeps what a thread has freed for that thread, so each worker would keep its peak."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


room_for = _Budget().room_for
