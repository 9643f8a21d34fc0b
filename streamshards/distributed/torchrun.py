"""Ends a job's ranks together under torchrun."""

import contextlib
import datetime
import itertools
import os
import threading
import time
from collections.abc import Iterator
from typing import Any, Literal, get_args

import torch

from .ranks import variable

# What a rank has just done when it meets the others.
Place = Literal["shards", "files"]
_PULSE = "streamshards/pulse"
_PULSE_SECONDS, _POLL_SECONDS, _LONGEST_SILENCE = 5.0, 0.2, 300.0
_jobs = itertools.count()
_within = threading.Lock()
_running: list["_Ranks"] = []


@contextlib.contextmanager
def ending_together() -> Iterator[None]:
    """Waits for the other ranks at the end of the block, unless it raises.

    torchrun kills all ranks when one exits with an error, and the other nodes 300 s after the
    first is done. Inside another such block, this one does nothing.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or not _within.acquire(False):
        yield
        return
    try:
        with contextlib.suppress(RuntimeError):  # the store goes when its node does
            _running.append(_Ranks(next(_jobs)))
        yield
    finally:
        ranks = _running.pop() if _running else None
        _within.release()
        if ranks:
            ranks.leave()
    if ranks:
        ranks.wait("ended")


def meet_other_ranks(place: Place) -> bool:
    """Waits until each has come here or has ended. False at once outside `ending_together`."""
    return bool(_running) and _running[0].wait(place)


class _Ranks:
    def __init__(self, job: int) -> None:
        self._job, self._rank = job, variable("RANK", 0)
        self._store: Any = torch.distributed.TCPStore(  # type: ignore[attr-defined]
            os.environ["MASTER_ADDR"],
            variable("MASTER_PORT", 0),
            timeout=datetime.timedelta(seconds=60),
        )
        for place in (*get_args(Place), "ended"):  # left by the try before a restart
            self._store.delete_key(self._key(place, self._rank))
        self._has_left, self._is_waiting = threading.Event(), False
        threading.Thread(target=self._beat, daemon=True).start()

    def leave(self) -> None:
        self._has_left.set()
        with contextlib.suppress(RuntimeError):
            for place in (*get_args(Place), "ended"):
                self._store.set(self._key(place, self._rank), "")

    def wait(self, place: str) -> bool:
        """A killed rank never reports, so this also ends once no rank shows life."""
        keys = [self._key(place, rank) for rank in range(variable("WORLD_SIZE", 1))]
        pulse, heard, has_met, self._is_waiting = None, time.monotonic(), False, True
        with contextlib.suppress(RuntimeError):
            self._store.set(keys[self._rank], "")
            while not (has_met := self._store.check(keys)):
                time.sleep(_POLL_SECONDS)
                if (now := self._store.add(_PULSE, 0)) != pulse:
                    pulse, heard = now, time.monotonic()
                elif time.monotonic() - heard > _LONGEST_SILENCE:
                    break
        self._is_waiting = False
        return has_met

    def _key(self, place: str, rank: int) -> str:
        # The count of restarts differs from node to node, so it cannot be part of a key.
        return f"streamshards/{place}/{self._job}/{rank}"

    def _beat(self) -> None:
        with contextlib.suppress(RuntimeError):
            while not self._has_left.wait(_PULSE_SECONDS):
                if not self._is_waiting:
                    self._store.add(_PULSE, 1)
