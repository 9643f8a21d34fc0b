"""Captions shards in this process."""

import os
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...api.starters import ShardUrl, shards
from ...core.errors import Skip
from ...core.seeds import stable_hash
from . import batches
from .captioner import Captioner
from .folder import Folder, Task

# Each worker holds a prepared batch, and a few are plenty to keep a model busy.
_MOST_WORKERS = 4
_TAR_OVERHEAD = 768  # a header and half a block of padding, for each member


class Outcome(NamedTuple):
    task: Task
    captions: int = 0
    skipped: int = 0
    failure: str | None = None
    waited: float = 0.0


class _Begun:
    """A shard whose samples have started to come."""

    def __init__(self, task: Task, folder: Folder) -> None:
        self.source = task.source()
        self.journal = folder.journal(task, self.source)
        self.finished = self.journal.captions.keys() | self.journal.refused.keys()
        self.met: set[str] = set()
        self.size = os.path.getsize(task.url) if os.path.isfile(task.url) else 0
        self.bytes_done = 0


@dataclass
class Worker:
    captioner: Captioner
    folder: Folder
    batch_size: int
    workers: int | None = None
    shard_options: dict[str, Any] = field(default_factory=dict)

    def load(self) -> None:
        if load := getattr(self.captioner, "load", None):
            load()

    def run(
        self, tasks: list[Task], on_batch: Callable[[int, float], None] = lambda images, share: None
    ) -> Generator[Outcome, None, None]:
        """`on_batch` gets the number of images, and an estimate of the share of the shard done."""
        by_url = {task.url: task for task in tasks}
        begun: dict[str, _Begun] = {}
        lock = threading.Lock()

        def begin(url: str) -> _Begun:
            with lock:
                if url not in begun:
                    begun[url] = _Begun(by_url[url], self.folder)
                return begun[url]

        def unfinished(sample: dict[str, Any]) -> dict[str, Any] | None:
            shard, key = begin(sample["__url__"]), sample["__key__"]
            size = sum(
                len(data) + _TAR_OVERHEAD for data in sample.values() if isinstance(data, bytes)
            )
            shard.met.add(key)
            if key in shard.finished:
                shard.bytes_done += size
                return None
            return {**sample, "__size__": size}

        def prepare(samples: list[dict[str, Any]]) -> list[Any]:
            keys, images, texts = (
                [s[name] for s in samples] for name in ("__key__", "image", "text")
            )
            size = sum(sample["__size__"] for sample in samples)
            return [batches.prepare(self.captioner, keys, images, texts), size]

        pipeline = (
            shards([ShardUrl(task.url) for task in tasks], **self.shard_options)
            .map(unfinished)
            .decode_image(transform=lambda image: image)
            .alt_text(missing="empty")
            .batch(self.batch_size, collate=prepare)
        )
        workers = min(_MOST_WORKERS, os.cpu_count() or 1) if self.workers is None else self.workers
        with pipeline.loader(
            workers=workers, prefetch=1, rank=0, world_size=1, on_error="skip-shards", max_skipped=1
        ) as loader:
            waited = 0.0
            for task, (shard, shard_batches) in zip(tasks, loader.by_shard()):
                state = begin(task.url)
                for batch, size in shard_batches:
                    self._caption(task, state, batch)
                    state.bytes_done += size
                    on_batch(len(batch.keys), state.bytes_done / state.size if state.size else 0)
                outcome = self._conclude(task, begun.pop(task.url), shard.complete, shard.skipped)
                before, waited = waited, loader.stats()["consumer_wait"]
                yield outcome._replace(waited=waited - before)

    def _caption(self, task: Task, state: _Begun, batch: batches.Prepared) -> None:
        seed = stable_hash(self.folder.settings["seed"], task.name)
        captions = batches.generate(self.captioner, batch, seed)
        # A short batch may end a broken shard, and would shift the batches of the mended one.
        full = len(batch.keys) + len(batch.refused) == self.batch_size
        with self.folder.writing():
            state.journal.add(captions, batch.refused, durable=full)

    def _conclude(self, task: Task, state: _Begun, complete: bool, skipped: list[Skip]) -> Outcome:
        if not complete:
            reason = next(skip.reason for skip in skipped if skip.key is None)
            with self.folder.writing():
                self.folder.fail(task, reason)
            return Outcome(task, failure=reason)
        name, journal = self.folder.settings["field"], state.journal
        captions = {key: {name: text} for key, text in journal.captions.items() if key in state.met}
        skipped = skipped + [Skip("", key, "prepare", why) for key, why in journal.refused.items()]
        with self.folder.writing():
            self.folder.finish(task, state.source, captions, skipped)
        return Outcome(task, len(captions), len(skipped))
