"""Captions shards in this process."""

import contextlib
import os
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...core.errors import BadData, Skip
from ...core.seeds import stable_hash
from ...io.fingerprint import file_stamp
from ...runtime.epoch_run import Shard
from . import batches
from .captioner import Captioner
from .folder import Folder
from .job_input import JobInput, Sample, sample_digest, samples_digest, skipping_loader
from .missing_alt import MissingAlt
from .review import Review
from .task import Task

# Each worker holds a prepared batch, and a few are plenty to keep a model busy.
_MOST_WORKERS = 4
_TAR_OVERHEAD = 768  # a header and half a block of padding, for each member
OnBatch = Callable[[int, float], None]


class Outcome(NamedTuple):
    task: Task
    captions: int = 0
    skipped: int = 0
    failure: str | None = None
    waited: float = 0.0
    done_elsewhere: bool = False
    missing_alt: MissingAlt | None = None


class _Begun:
    """A shard whose samples have started to come."""

    def __init__(self, task: Task, folder: Folder, job_input: JobInput) -> None:
        self.file = task.file
        self.stamp = file_stamp(self.file) if self.file else None
        self.fingerprint = job_input.fingerprint(task)
        self.journal = folder.journal(task, self.fingerprint, job_input.settings())
        self.met: set[str] = set()
        # A stream cannot be read ahead of time, so it is known by its samples.
        self.digests: dict[str, str] = {}
        self.missing_alt = MissingAlt()
        self.bytes_done = 0

    def unfinished(self, sample: Sample) -> Sample | None:
        key = sample["__key__"]
        size = sum(len(data) + _TAR_OVERHEAD for data in sample.values() if isinstance(data, bytes))
        self.met.add(key)
        if not self.file:
            self.digests[key] = sample_digest(sample)
        if self.journal.has(key, self.digests.get(key)):
            self.bytes_done += size
            return None
        return {**sample, "__size__": size}


@dataclass
class Worker:
    captioner: Captioner
    folder: Folder
    batch_size: int
    workers: int | None
    input: JobInput

    def load(self) -> None:
        if load := getattr(self.captioner, "load", None):
            load()

    def run(
        self, tasks: list[Task], on_batch: OnBatch = lambda images, share: None
    ) -> Generator[Outcome, None, None]:
        """`on_batch` gets the number of images, and an estimate of the share of the shard done."""
        by_url = {task.url: task for task in tasks}
        begun: dict[str, _Begun] = {}
        locks = {url: threading.Lock() for url in by_url}

        def begin(url: str) -> _Begun:
            with locks[url]:
                if url not in begun:
                    begun[url] = _Begun(by_url[url], self.folder, self.input)
                return begun[url]

        pipeline = self.input.pipeline(tasks, lambda s: begin(s["__url__"]).unfinished(s))
        workers = min(_MOST_WORKERS, os.cpu_count() or 1) if self.workers is None else self.workers
        with skipping_loader(
            pipeline.batch(self.batch_size, collate=self._prepare), workers
        ) as loader:
            waited = 0.0
            for task, (shard, shard_batches) in zip(tasks, loader.by_shard()):
                outcome = self._shard(task, begin(task.url), shard, shard_batches, on_batch)
                for _ in shard_batches:  # or its samples would begin it anew
                    pass
                del begun[task.url]
                before, waited = waited, loader.stats()["consumer_wait"]
                yield outcome._replace(waited=waited - before)

    def _prepare(self, samples: list[Sample]) -> list[Any]:
        keys, images, texts = ([s[name] for s in samples] for name in ("__key__", "image", "text"))
        return [
            batches.prepare(self.captioner, keys, images, texts),
            sum(sample["__size__"] for sample in samples),
            MissingAlt.among(samples, self.input.limits),
        ]

    def _shard(
        self, task: Task, state: _Begun, shard: Shard, prepared: Iterator[Any], on_batch: OnBatch
    ) -> Outcome:
        files = self.folder.files(task.name)
        try:
            with contextlib.ExitStack() as stack:
                with self.folder.writing(one_shard=True):
                    stack.enter_context(state.journal.held())
                if files.has_output:
                    return self._made_meanwhile(task)
                for batch, size, missing_alt in prepared:
                    self._caption(task, state, batch)
                    state.missing_alt.add(missing_alt)
                    state.bytes_done += size
                    whole = state.stamp.size if state.stamp else 0
                    on_batch(len(batch.keys), state.bytes_done / whole if whole else 0)
                return self._conclude(task, state, shard)
        except BadData as error:
            with self.folder.writing():
                files.fail(task, str(error), opened=bool(state.met) or len(shard.skipped) > 1)
            return Outcome(task, failure=str(error))

    def _made_meanwhile(self, task: Task) -> Outcome:
        if task.reads_once:
            return Outcome(task, failure="another job has just made an output of its name")
        verdict = Review(self.folder, self.input, overwrite=False).of(task)
        if verdict.state in ("done", "unchecked"):
            return Outcome(task, done_elsewhere=True)
        return Outcome(task, failure=f"another job got there first: {verdict.note or task.name}")

    def _caption(self, task: Task, state: _Begun, batch: batches.Prepared) -> None:
        seed = stable_hash(self.folder.settings["seed"], task.name)
        captions = batches.generate(self.captioner, batch, seed)
        keys = [*batch.keys, *batch.refused]
        digests = {key: state.digests[key] for key in keys if key in state.digests}
        with self.folder.writing():
            # A short batch may end a broken shard, and would shift the batches of the mended one.
            state.journal.add(
                captions, batch.refused, digests, durable=len(keys) == self.batch_size
            )

    def _conclude(self, task: Task, state: _Begun, shard: Shard) -> Outcome:
        if not shard.complete:
            raise BadData(next(skip.reason for skip in shard.skipped if skip.key is None))
        touched = state.file and file_stamp(state.file) not in (None, state.stamp)
        if touched and self.input.fingerprint(task).get("whole") != state.fingerprint["whole"]:
            raise BadData("the shard changed while it was being captioned")
        name, journal, met = self.folder.settings["field"], state.journal, state.met
        captions = {key: {name: text} for key, text in journal.captions.items() if key in met}
        skipped = shard.skipped + [
            Skip("", key, "prepare", why) for key, why in journal.refused.items() if key in met
        ]
        details = state.fingerprint | {"reading": self.input.settings()}
        if not state.file:
            details["samples"] = samples_digest(state.digests)
        with self.folder.writing(one_shard=True):
            self.folder.finish(task, journal, captions, skipped, details)
        return Outcome(task, len(captions), len(skipped), missing_alt=state.missing_alt)
