"""Reads a remote file with several requests at once, as many as its reader keeps waiting for."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

from ...core.concurrency import Background, CancelScope
from .connection import BLOCK

PIECE = 4 * BLOCK
# Beyond the first of each file, so many pieces are on their way in a process: 64 MiB.
_SPARE_PIECES = 16


class _Spares:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.pieces = threading.Semaphore(_SPARE_PIECES)


_spares = _Spares()


def read_ahead(
    fetch: Callable[[int, int], bytes], start: int, size: int, scope: CancelScope
) -> Generator[bytes, None, None]:
    pending: deque[Background[bytes]] = deque()
    spares, borrowed, width = _spares.pieces, 0, 2

    def request(first: int, stop: int) -> Background[bytes]:
        def piece(_: Any) -> Generator[bytes, None, None]:
            yield fetch(first, stop)

        return Background(piece, 2, scope, "range")

    try:
        while pending or start < size:
            while start < size and len(pending) < width:
                if len(pending) > borrowed:
                    if not spares.acquire(blocking=False):
                        break
                    borrowed += 1
                pending.append(request(start, start := min(start + PIECE, size)))
            try:
                data = pending[0].get(0)
                width = max(2, width - 1)
            except TimeoutError:
                data, width = pending[0].get(None), min(2 * width, _SPARE_PIECES + 1)
            pending.popleft().close()
            if borrowed:
                borrowed -= 1
                spares.release()
            yield data
    finally:
        for each in pending:
            each.close(patience=0)
        for _ in range(borrowed):
            spares.release()
