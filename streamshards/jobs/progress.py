"""How far one process has come, and the bar that shows it."""

import threading
import time
from typing import Any

from tqdm.auto import tqdm


class Pace:
    """`share` is the part of a shard that samples make up, or 0 where its size is not known."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.samples = self._done = self._samples_of_done = 0
        self._open_share = 0.0

    def on_batch(self, samples: int, share: float) -> None:
        self.samples += samples
        self._open_share += share

    def on_shard(self, rows: int, share: float) -> None:
        """`share` is the sum of its batches' shares."""
        self._done += 1
        self._samples_of_done += rows
        self._open_share = max(0.0, self._open_share - share)
        self.samples = max(self.samples, self._samples_of_done)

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
        self._pace, self._lock = Pace(), threading.Lock()
        self.start = self._pace.start

    def on_batch(self, samples: int, share: float) -> None:
        self._pace.on_batch(samples, share)
        self._show()

    def on_shard(self, rows: int, share: float) -> None:
        self._pace.on_shard(rows, share)
        self._show()

    def _show(self) -> None:
        with self._lock:
            self._bar.set_postfix_str(f"{self._pace.rate:.2f} images/s", refresh=False)
            self._bar.update(min(self._pace.shards, self._bar.total) - self._bar.n)

    def close(self) -> None:
        self._bar.close()
