"""Runs a function over shards in this process, with calls in flight across their boundaries."""

import contextlib
import functools
import threading
from collections import Counter, deque
from collections.abc import Callable, Container, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ..core.errors import BadData, StreamShardsError
from ..core.seeds import stable_hash
from .activity import Activity
from .calls import call, keys_of
from .folder import Folder
from .job_input import JobInput
from .journal import Results
from .review import Review
from .shard_work import Outcome, ShardWork
from .slots import Slots
from .tally import kind_of_skip
from .task import Task

FLUSH_SECONDS = 1.0
_MOST_FAILURES_AT_FIRST = 256
OnBatch: TypeAlias = Callable[[int, float], None]


@dataclass
class Worker:
    """What a process needs for its shards. Ray sends a copy to each actor."""

    fn: Callable[[Any], Any]
    input: JobInput
    folder: Folder
    activity: Activity
    seed: int
    concurrency: int
    redo: Callable[[dict[str, Any]], Any] | None
    # Until the function has done one sample, it may be at fault for all that it skips.
    has_worked: bool = False
    has_begun: bool = False
    first_failures: Counter[str] = field(default_factory=Counter)

    def load(self) -> None:
        if load := getattr(self.fn, "load", None):
            load()

    def run(
        self, tasks: list[Task], updates: Container[Task], on_batch: OnBatch | None = None
    ) -> Generator[Outcome, None, None]:
        """Gives the shards as they finish. `on_batch` gets samples and their share of a shard."""
        self.has_begun = True
        return _Pass(self, tasks, updates, on_batch).outcomes()


class _Pass:
    """The caller's thread reads. Whichever thread ends a shard's last call writes its output."""

    def __init__(
        self, worker: Worker, tasks: list[Task], updates: Container[Task], on_batch: OnBatch | None
    ) -> None:
        self._worker, self._folder = worker, worker.folder
        self._tasks, self._updates, self._on_batch = tasks, updates, on_batch
        self._slots = Slots(worker.concurrency)
        self._opener = ThreadPoolExecutor(2, "streamshards-open")
        self._begun: dict[int, Future[ShardWork]] = {}
        self._open: set[ShardWork] = set()
        self._doubtful: list[ShardWork] = []
        self._outcomes: deque[Outcome] = deque()
        self._lock, self._ended = threading.Lock(), threading.Event()

    def outcomes(self) -> Generator[Outcome, None, None]:
        worker, state = self._worker, "stopped"
        worker.activity.begin()
        flusher = threading.Thread(target=self._flush, name="streamshards-flush", daemon=True)
        flusher.start()
        try:
            yield from self._read()
            while self._slots.wait(lambda: self._outcomes):
                yield from self._finished()
            self._end_the_doubtful()
            yield from self._finished()
            state = "finished"
        finally:
            self._ended.set()
            self._slots.close()
            self._opener.shutdown(wait=False, cancel_futures=True)
            flusher.join()
            for work in list(self._open):
                with contextlib.suppress(OSError, StreamShardsError):
                    work.cleanup.close()
            worker.activity.note(state)

    def _read(self) -> Iterator[Outcome]:
        job_input, waited = self._worker.input, 0.0
        with job_input.loader(self._tasks, lambda n: self._work(n).wants) as loader:
            for number, (shard, batches) in enumerate(loader.by_shard()):
                work = self._work(number)
                work.shard = shard
                is_ours = self._take(work)
                for batch in batches:
                    if is_ours:
                        share = work.hold(keys := keys_of(batch))
                        self._slots.run(functools.partial(self._call, work, batch, keys, share))
                        yield from self._finished()
                del self._begun[number]
                before, waited = waited, loader.stats()["consumer_wait"]
                work.waited = waited - before
                if is_ours:
                    self._slots.run(functools.partial(self._release, work))
                yield from self._finished()

    def _finished(self) -> Iterator[Outcome]:
        while self._outcomes:
            outcome = self._outcomes.popleft()
            self._worker.activity.pace.on_shard(outcome.fresh, outcome.share)
            yield outcome

    def _work(self, number: int) -> ShardWork:
        """Begins the next shard too, since a fingerprint takes the reading of a whole file."""
        worker = self._worker
        with self._lock:
            for place, task in enumerate(self._tasks[number : number + 2], number):
                if place not in self._begun:
                    arguments = task, self._folder, worker.input, task in self._updates, worker.redo
                    self._begun[place] = self._opener.submit(ShardWork, *arguments)
            begun = self._begun[number]
        return begun.result()

    def _take(self, work: ShardWork) -> bool:
        """Locks the shard. False if that has settled it."""
        self._open.add(work)
        try:
            with self._folder.writing(one_shard=True):
                work.cleanup.enter_context(work.journal.held())
        except BadData as error:
            self._close(work, self._failure(work, error))
            return False
        if made := work.was_made_meanwhile():
            self._close(work, self._made_meanwhile(work.task))
        return not made

    def _call(self, work: ShardWork, batch: Any, keys: list[str], share: float) -> None:
        worker, seed = self._worker, stable_hash(self._worker.seed, work.task.name)
        is_alone = worker.concurrency == 1
        if isinstance(batch, dict):
            batch["__seed__"] = seed
            if worker.redo:
                batch["__before__"] = [work.before.get(key) for key in keys]
        results = call(worker.fn, batch, seed if is_alone else None)
        # A short batch may end a broken shard, and would shift the batches of the mended one.
        is_whole = not is_alone or work.before or len(keys) >= (worker.input.batch_size or 0)
        is_first = bool(results.rows) and not worker.has_worked
        worker.has_worked |= is_first
        with self._folder.writing():
            work.add(results, durable=bool(is_whole) and worker.has_worked)
        worker.activity.on_batch(len(keys), share)
        if self._on_batch:
            self._on_batch(len(keys), share)
        if is_first:
            self._end_the_doubtful()
        elif not worker.has_worked:
            self._note_failures(results)
        self._release(work)

    def _note_failures(self, results: Results) -> None:
        failures = self._worker.first_failures
        with self._lock:
            for stage, reason in results.skipped.values():
                failures[kind_of_skip({"stage": stage, "reason": reason})] += 1
            if failures.total() >= _MOST_FAILURES_AT_FIRST:
                raise StreamShardsError(
                    f"the first {failures.total()} samples all failed, so the job stops and "
                    f"records none of them. The last, in stage {stage}: {reason}"
                )

    def _release(self, work: ShardWork) -> None:
        if not work.release() or self._ended.is_set():
            return
        with self._lock:
            if not self._worker.has_worked and work.journal.skipped and not work.journal.rows:
                self._doubtful.append(work)
                return
        self._conclude(work)

    def _end_the_doubtful(self) -> None:
        with self._lock:
            doubtful, self._doubtful = self._doubtful, []
        for work in doubtful:
            self._conclude(work)

    def _conclude(self, work: ShardWork) -> None:
        try:
            if work.was_made_meanwhile():  # a store has no locks
                work.journal.remove()
                outcome = self._made_meanwhile(work.task)
            else:
                outcome = work.conclude(getattr(self._worker.fn, "types", {}))
        except BadData as error:
            outcome = self._failure(work, error)
        self._close(work, outcome)

    def _close(self, work: ShardWork, outcome: Outcome) -> None:
        with self._folder.writing():
            work.cleanup.close()
        self._open.discard(work)
        self._outcomes.append(outcome)

    def _failure(self, work: ShardWork, error: BadData) -> Outcome:
        with self._folder.writing():
            opened = bool(work.met) or len(work.shard.skipped) > 1
            work.files.fail(work.task, str(error), opened)
        return work.outcome(failure=str(error))

    def _made_meanwhile(self, task: Task) -> Outcome:
        if task.reads_once:
            return Outcome(task, failure="another job has just made an output of its name")
        verdict = Review(self._folder, self._worker.input, overwrite=False).of(task)
        if verdict.state in ("done", "unchecked"):
            return Outcome(task, done_elsewhere=True)
        return Outcome(task, failure=f"another job got there first: {verdict.note or task.name}")

    def _flush(self) -> None:
        try:
            with ThreadPoolExecutor(8, "streamshards-flush") as pool:
                while not self._ended.wait(FLUSH_SECONDS):
                    with self._folder.writing():
                        list(pool.map(lambda work: work.journal.flush(), list(self._open)))
                    self._worker.activity.note_now_and_then()
        except Exception as error:
            self._slots.fail(error)
