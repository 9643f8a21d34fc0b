"""How far each rank has come: its bar, its notes, and what `status` makes of them."""

import contextlib
import json
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from tqdm.auto import tqdm

from ...io.output.atomic import json_bytes
from ...io.output.locations import Location, StoreError
from ...sidecars.names import RECORDS
from .state import in_threads

_SECONDS_BETWEEN_NOTES = 5.0
_SILENCE = 60.0  # after which a rank no longer counts as working
_NOTES_IN_A_RATE = 120


class Throughput:
    """`share` is the part of a shard that samples make up, or 0 where its size is not known."""

    def __init__(self, on_change: Callable[["Throughput"], None] | None = None) -> None:
        self.start, self._on_change = time.perf_counter(), on_change
        self.samples = self._done = self._samples_of_done = 0
        self.waited = self._open_share = 0.0
        self.last_result: float | None = None

    def on_batch(self, samples: int, share: float) -> None:
        self.samples += samples
        self._open_share += share
        self.last_result = time.time()
        if self._on_change:
            self._on_change(self)

    def on_shard(self, samples: int, share: float) -> None:
        """Takes the sums of its batches."""
        self._done += 1
        self._samples_of_done += samples
        self._open_share = max(0.0, self._open_share - share)
        self.samples = max(self.samples, self._samples_of_done)
        if self._on_change:
            self._on_change(self)

    @property
    def rate(self) -> float:
        return self.samples / (time.perf_counter() - self.start)

    @property
    def shards(self) -> float:
        return self._done + self.open_share

    @property
    def open_share(self) -> float:
        if self._open_share > 1e-9 or not self._samples_of_done:
            return self._open_share
        # A stream's size is unknown, so go by the earlier ones.
        return min(0.94, (self.samples / self._samples_of_done - 1) * self._done)


class Bar:
    def __init__(self, shards: int, shown: bool) -> None:
        layout = "|{bar}| {n:.1f}/{total} shards{postfix} [{elapsed}, {remaining} left]"
        self._bar: Any = tqdm(total=shards, disable=not shown, bar_format=layout, smoothing=0)

    def show(self, throughput: Throughput) -> None:
        self._bar.set_postfix_str(f"{throughput.rate:.2f} images/s", refresh=False)
        self._bar.update(min(throughput.shards, self._bar.total) - self._bar.n)

    def close(self) -> None:
        self._bar.close()


class Heartbeat:
    """The notes are only for display, so one that cannot be written stops nothing."""

    def __init__(self, folder: Location, rank: int, world_size: int) -> None:
        self._folder, self._rank, self._world_size = folder, rank, world_size
        self.actor: int | None = None
        self.throughput = Throughput()
        self._history: deque[tuple[float, int, float]] = deque(maxlen=_NOTES_IN_A_RATE)
        self._noted_at = 0.0

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self._history = self._history or deque([(time.time(), 0, 0.0)], _NOTES_IN_A_RATE)
        self.note("working")
        try:
            yield
        except BaseException:
            self.note("stopped")
            raise
        self.note("finished")

    def note_now_and_then(self) -> None:
        if time.time() - self._noted_at >= _SECONDS_BETWEEN_NOTES:
            self.note("working")

    def note(self, state: str) -> None:
        now = self._noted_at = time.time()
        then, samples, shards = self._history[0]
        self._history.append((now, self.throughput.samples, self.throughput.shards))
        seconds = max(now - then, 1e-6)
        content = {
            "rank": self._rank,
            "world_size": self._world_size,
            "actor": self.actor,
            "host": socket.gethostname(),
            "state": state,
            "noted": now,
            "last_result": self.throughput.last_result,
            "samples": self.throughput.samples,
            "samples_a_second": (self.throughput.samples - samples) / seconds,
            "shards_a_second": max(0.0, self.throughput.shards - shards) / seconds,
            "open_shards": self.throughput.open_share,
        }
        name = str(self._rank) if self.actor is None else f"{self._rank}-{self.actor}"
        with contextlib.suppress(OSError, StoreError):
            (self._folder / RECORDS / "ranks" / name).write(json_bytes(content))


def ranks_and_pace(folder: Location, remaining: int) -> dict[str, Any]:
    """The ranks of the latest run, their throughput, and the seconds left if any is working."""
    notes = list(filter(None, in_threads(_read, (folder / RECORDS / "ranks").visible_files())))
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
