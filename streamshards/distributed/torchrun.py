"""Ends a job's ranks together under torchrun."""

import contextlib
import datetime
import itertools
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

from .ranks import variable

_PULSE = "streamshards/pulse"
_PULSE_SECONDS, _POLL_SECONDS, _LONGEST_SILENCE = 5.0, 0.5, 300.0
_jobs = itertools.count()
_within = threading.Lock()


@contextlib.contextmanager
def ending_together() -> Iterator[None]:
    """Waits for the other ranks at the end of the block, unless it raises.

    torchrun kills all ranks when one exits with an error, and the other nodes 300 s after the
    first is done. Inside another such block, this one does nothing.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or not _within.acquire(False):
        yield
        return
    # The count of restarts differs from node to node, so it cannot be part of a key.
    job, stop = next(_jobs), threading.Event()
    keys = [f"streamshards/ended/{job}/{rank}" for rank in range(variable("WORLD_SIZE", 1))]
    own, store = keys[variable("RANK", 0)], None
    try:
        with contextlib.suppress(RuntimeError):  # the store goes when its node does
            store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
                os.environ["MASTER_ADDR"],
                variable("MASTER_PORT", 0),
                timeout=datetime.timedelta(seconds=60),
            )
            store.delete_key(own)  # left by the try before a restart
            threading.Thread(target=_beat, args=(store, stop), daemon=True).start()
        yield
    finally:
        stop.set()
        _within.release()
        if store:
            with contextlib.suppress(RuntimeError):
                store.set(own, "")
    if store:
        with contextlib.suppress(RuntimeError):
            _wait(store, keys)


def _beat(store: Any, stop: threading.Event) -> None:
    with contextlib.suppress(RuntimeError):
        while not stop.wait(_PULSE_SECONDS):
            store.add(_PULSE, 1)


def _wait(store: Any, keys: list[str]) -> None:
    """A killed rank never reports, so this also ends once no rank shows life."""
    pulse, heard = None, time.monotonic()
    while not store.check(keys) and time.monotonic() - heard < _LONGEST_SILENCE:
        time.sleep(_POLL_SECONDS)
        if (now := store.add(_PULSE, 0)) != pulse:
            pulse, heard = now, time.monotonic()
