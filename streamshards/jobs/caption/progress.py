"""The progress bar of a caption job."""

import time
from typing import Any

from tqdm.auto import tqdm


class Bar:
    def __init__(self, shards: int, shown: bool) -> None:
        layout = "|{bar}| {n:.1f}/{total} shards{postfix} [{elapsed}, {remaining} left]"
        self._bar: Any = tqdm(total=shards, disable=not shown, bar_format=layout, smoothing=0)
        self._shards = self._images = self._images_of_shard = 0
        self.start = time.perf_counter()

    def on_batch(self, images: int, share: float) -> None:
        self._images_of_shard += images
        if not share and self._images:  # a stream's size is unknown, so go by the earlier ones
            share = self._images_of_shard * self._shards / self._images
        self._show(self._shards + min(share, 0.94))

    def on_shard(self, captions: int) -> None:
        self._images += self._images_of_shard or captions
        self._shards, self._images_of_shard = self._shards + 1, 0
        self._show(self._shards)

    def _show(self, shards: float) -> None:
        rate = (self._images + self._images_of_shard) / (time.perf_counter() - self.start)
        self._bar.set_postfix_str(f"{rate:.2f} images/s", refresh=False)
        self._bar.update(shards - self._bar.n)

    def close(self) -> None:
        self._bar.close()
