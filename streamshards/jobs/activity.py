"""What each rank notes of its pace, and what `status` makes of the notes."""

import contextlib
import json
import socket
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..io.output.atomic import json_bytes
from ..io.output.locations import Location, StoreError
from ..sidecars.record import RECORDS
from .progress import Pace

_SECONDS_BETWEEN_NOTES = 5.0
_SILENCE = 60.0  # after which a rank no longer counts as working
_NOTES_IN_A_RATE = 120


class Activity:
    """The notes are only for display, so one that cannot be written stops nothing."""

    def __init__(self, folder: Location, rank: int, world_size: int) -> None:
        self._folder, self._rank, self._world_size = folder, rank, world_size
        self.actor: int | None = None
        self.pace = Pace()
        self._history: deque[tuple[float, int, float]] = deque(maxlen=_NOTES_IN_A_RATE)
        self._last_result: float | None = None
        self._noted_at = 0.0

    def begin(self) -> None:
        self._history = self._history or deque([(time.time(), 0, 0.0)], _NOTES_IN_A_RATE)
        self.note("working")

    def on_batch(self, samples: int, share: float) -> None:
        self.pace.on_batch(samples, share)
        self._last_result = time.time()

    def note_now_and_then(self) -> None:
        if time.time() - self._noted_at >= _SECONDS_BETWEEN_NOTES:
            self.note("working")

    def note(self, state: str) -> None:
        now = self._noted_at = time.time()
        then, samples, shards = self._history[0]
        self._history.append((now, self.pace.samples, self.pace.shards))
        seconds = max(now - then, 1e-6)
        content = {
            "rank": self._rank,
            "world_size": self._world_size,
            "actor": self.actor,
            "host": socket.gethostname(),
            "state": state,
            "noted": now,
            "last_result": self._last_result,
            "samples": self.pace.samples,
            "samples_a_second": (self.pace.samples - samples) / seconds,
            "shards_a_second": max(0.0, self.pace.shards - shards) / seconds,
            "open_shards": self.pace.open_share,
        }
        name = str(self._rank) if self.actor is None else f"{self._rank}-{self.actor}"
        with contextlib.suppress(OSError, StoreError):
            (self._folder / RECORDS / "ranks" / name).write(json_bytes(content))


def pace(folder: Location, remaining: int) -> dict[str, Any]:
    """The ranks of the latest run, their throughput, and the seconds left if any is working."""
    with ThreadPoolExecutor(16) as pool:
        notes = list(filter(None, pool.map(_read, (folder / RECORDS / "ranks").visible_files())))
    now = time.time()
    for note in notes:
        if note["state"] == "working" and now - note["noted"] > _SILENCE:
            note["state"] = "silent"
    latest = max(notes, key=lambda note: note["noted"], default={})
    ranks = [note for note in notes if _layout(note) == _layout(latest)]
    working = [note for note in ranks if note["state"] == "working"]
    shards_a_second = sum(note["shards_a_second"] for note in working)
    left = max(0.0, remaining - sum(note["open_shards"] for note in working))
    return {
        "ranks": sorted(ranks, key=lambda note: (note["rank"], note["actor"] or 0)),
        "samples_a_second": sum(note["samples_a_second"] for note in working) if working else None,
        "seconds_left": left / shards_a_second if shards_a_second else None,
    }


def _layout(note: dict[str, Any]) -> tuple[int, bool]:
    return note["world_size"], note["actor"] is None


def _read(path: Location) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        note = dict(json.loads(path.read()))
        return note if {"state", "noted", "open_shards"} <= note.keys() else None
    return None
