"""Takes shards through their writers in this process, with calls in flight across shards."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias

from ...core.errors import BadData, StreamShardsError
from ...io.content_digests import file_stamp
from ...sources.job_shards import JobShard
from ...sources.parts.seeking import Entry
from ..folder.progress import Heartbeat, Throughput
from ..job_input import JobInput
from .calls import first_of, size_of
from .options import RunOptions
from .sinks import Outcome, Plan, ShardWriter
from .slots import Slots

Work: TypeAlias = Callable[
    [Plan, Heartbeat, Mapping[JobShard, bool]], Generator[Outcome, None, None]
]
FLUSH_SECONDS = 1.0
_TAR_OVERHEAD = 768  # a header and half a block of padding, for each member


def outcomes_of(
    plan: Plan, heartbeat: Heartbeat, to_do: Mapping[JobShard, bool]
) -> Generator[Outcome, None, None]:
    """Writes shards into the plan's folder. `to_do` tells of each whether it is an update."""
    worker = Worker(
        plan.input,
        plan.options,
        list(to_do),
        lambda shard: plan.sink.writer(plan, shard, to_do[shard]),
        heartbeat.throughput,
        heartbeat.note_now_and_then,
    )
    with heartbeat.working():
        yield from worker.outcomes()


@dataclass(eq=False)
class _OpenShard:
    writer: ShardWriter
    file_size: int
    holders: int = 1  # the reader, and each batch that is on its way
    failure: str | None = None
    wanted: int = 0
    wanted_bytes: int = 0
    samples: int = 0
    share: float = 0.0  # of the shard that those samples make up, or 0 if that is not known

    def wants(self, entry: Entry) -> bool:
        if is_wanted := self.writer.wants(entry):
            self.wanted += 1
            self.wanted_bytes += entry.size + _TAR_OVERHEAD * (len(entry.sample or ()) - 2)
        return is_wanted


class Worker:
    """The caller's thread reads. Whichever thread ends a shard's last batch finishes it.

    `on_second` is called every second, from another thread.
    """

    def __init__(
        self,
        job_input: JobInput,
        options: RunOptions,
        shards: Sequence[JobShard],
        writer_for: Callable[[JobShard], ShardWriter],
        throughput: Throughput | None = None,
        on_second: Callable[[], None] = lambda: None,
    ) -> None:
        self._input, self._options, self._shards = job_input, options, shards
        self._writer_for, self._on_second = writer_for, on_second
        self._throughput = throughput or Throughput()
        self._slots = Slots(options.concurrency)
        self._opener = ThreadPoolExecutor(2, "streamshards-open")
        self._opening: dict[int, Future[_OpenShard]] = {}
        self._open: set[_OpenShard] = set()
        self._waiting: list[_OpenShard] = []
        self._outcomes: deque[Outcome] = deque()
        self._lock, self._ended = threading.Lock(), threading.Event()

    def outcomes(self) -> Generator[Outcome, None, None]:
        """Gives the shards as they finish."""
        flusher = threading.Thread(target=self._flush, name="streamshards-flush", daemon=True)
        flusher.start()
        try:
            yield from self._read()
            while self._slots.wait(lambda: self._outcomes):
                yield from self._finished()
            self._finish_waiting()
            yield from self._finished()
        finally:
            self._ended.set()
            self._slots.close()
            self._opener.shutdown(wait=False, cancel_futures=True)
            flusher.join()
            for shard in list(self._open):
                with contextlib.suppress(OSError, StreamShardsError):
                    shard.writer.close()

    def _read(self) -> Iterator[Outcome]:
        options, left, waited = self._options, self._options.limit, self._throughput.waited
        with self._input.loader(
            self._shards, lambda number: self._opened(number).wants, options.seed, options.workers
        ) as loader:
            for number, (reading, batches) in enumerate(loader.by_shard()):
                shard = self._opened(number)
                shard.writer.reading = reading
                is_ours = self._begin(shard)
                for batch in batches:
                    if is_ours and not shard.failure:
                        batch = first_of(batch, left) if left else batch
                        left = left and left - size_of(batch)
                        with self._lock:
                            shard.holders += 1
                        self._slots.run(functools.partial(self._add, shard, batch))
                        yield from self._finished()
                    if left == 0:
                        break
                del self._opening[number]
                self._throughput.waited = waited + loader.stats()["consumer_wait"]
                if is_ours:
                    self._slots.run(functools.partial(self._release, shard))
                yield from self._finished()
                if left == 0:
                    return

    def _finished(self) -> Iterator[Outcome]:
        while self._outcomes:
            yield self._outcomes.popleft()

    def _opened(self, number: int) -> _OpenShard:
        """Opens the next shard too, since a fingerprint takes the reading of a whole file."""

        def open_shard(shard: JobShard) -> _OpenShard:
            stamp = file_stamp(shard.path or "")
            return _OpenShard(self._writer_for(shard), stamp.size if stamp else 0)

        with self._lock:
            for place, shard in enumerate(self._shards[number : number + 2], number):
                if place not in self._opening:
                    self._opening[place] = self._opener.submit(open_shard, shard)
            opening = self._opening[number]
        return opening.result()

    def _begin(self, shard: _OpenShard) -> bool:
        """False if that has settled it."""
        self._open.add(shard)
        try:
            outcome = shard.writer.begin()
        except BadData as error:
            outcome = shard.writer.fail(str(error))
        if outcome:
            self._close(shard, outcome)
        return not outcome

    def _add(self, shard: _OpenShard, batch: Any) -> None:
        count = size_of(batch)
        try:
            shard.writer.add(batch)
        except BadData as error:
            shard.failure = str(error)
        whole = shard.wanted * shard.file_size
        share = count * shard.wanted_bytes / whole if whole else 0.0
        with self._lock:
            shard.samples, shard.share = shard.samples + count, shard.share + share
            self._throughput.on_batch(count, share)
            is_due = self._waiting and not self._waiting[0].writer.must_wait
        if is_due:
            self._finish_waiting()
        self._release(shard)

    def _release(self, shard: _OpenShard) -> None:
        with self._lock:
            shard.holders -= 1
            if shard.holders or self._ended.is_set():
                return
            if shard.writer.must_wait:
                return self._waiting.append(shard)
        self._finish(shard)

    def _finish_waiting(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, []
        for shard in waiting:
            self._finish(shard)

    def _finish(self, shard: _OpenShard) -> None:
        writer = shard.writer
        try:
            outcome = writer.fail(shard.failure) if shard.failure else writer.finish()
        except BadData as error:
            outcome = writer.fail(str(error))
        self._close(shard, outcome)

    def _close(self, shard: _OpenShard, outcome: Outcome) -> None:
        shard.writer.close()
        with self._lock:
            self._open.discard(shard)
            self._throughput.on_shard(shard.samples, shard.share)
        self._outcomes.append(outcome)

    def _flush(self) -> None:
        try:
            with ThreadPoolExecutor(8, "streamshards-flush") as pool:
                while not self._ended.wait(FLUSH_SECONDS):
                    list(pool.map(lambda shard: shard.writer.flush(), list(self._open)))
                    self._on_second()
        except Exception as error:
            self._slots.fail(error)
