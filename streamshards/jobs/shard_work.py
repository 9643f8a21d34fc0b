"""One shard, from its first sample to its output."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..core.errors import BadData, ConfigError, Skip
from ..io.content_digests import file_stamp
from ..runtime.epoch_run import Shard
from ..sidecars.rows import Rows
from ..sources.parts.seeking import Entry
from .calls import COUNT, stored_part
from .folder import Folder
from .job_input import JobInput, sample_digest, samples_digest
from .journal import Results
from .task import Task

_TAR_OVERHEAD = 768  # a header and half a block of padding, for each member
_MOST_LABELS = 1000


class Outcome(NamedTuple):
    """`fresh` counts the samples of this run, and `share` is their part of the shard."""

    task: Task
    rows: int = 0
    skipped: int = 0
    failure: str | None = None
    waited: float = 0.0
    done_elsewhere: bool = False
    counts: Counter[str] | None = None
    fresh: int = 0
    share: float = 0.0


class ShardWork:
    """With `update`, the rows of the present output stand unless `redo` asks for them again."""

    def __init__(
        self,
        task: Task,
        folder: Folder,
        job_input: JobInput,
        update: bool,
        redo: Callable[[dict[str, Any]], Any] | None,
    ) -> None:
        self.task, self._folder, self._input, self._redo = task, folder, job_input, redo
        self.files = folder.files(task.name)
        self._stamp = file_stamp(task.file) if task.file else None
        self._fingerprint = job_input.fingerprint(task)
        self.journal = folder.journal(task, self._fingerprint, job_input.settings())
        self.cleanup = contextlib.ExitStack()
        # The keys in their order. A stream cannot be read ahead of time, so it has their digests.
        self.met: dict[str, str | None] = {}
        self.before: Rows = {}  # the earlier rows of the samples that are done again
        self.shard = Shard(task.url)
        self.waited = 0.0
        self._sizes: dict[str, int] = {}
        self._counts: Counter[str] = Counter()
        self._fresh, self._share, self._holders = 0, 0.0, 1
        self._lock = threading.Lock()
        self._record = self.files.record() if update and self.files.has_output else None
        self._earlier = Results({}, {})
        if self._record:
            skips = {s["key"]: (s["stage"], s["reason"]) for s in self._record.skipped}
            self._earlier = Results(self.files.rows(), skips)

    def was_made_meanwhile(self) -> bool:
        return self.files.has_output and not (self._record and self._record == self.files.record())

    def wants(self, entry: Entry) -> bool:
        """Is asked for each sound sample, in their order."""
        key, sample = entry.key, entry.sample or {}
        if key in self.met:
            entry.problem = "an earlier sample has the same key"
            return True
        digest = self.met[key] = None if self.task.file else sample_digest(sample)
        if not self.journal.has(key, digest) and not self._keeps_earlier(key, digest):
            self._sizes[key] = entry.size + _TAR_OVERHEAD * (len(sample) - 2)
            return True
        if self._redo and (row := self.journal.rows.get(key)) and self._redo(row):
            self.before[key], self._sizes[key] = row, 0
            return True
        return False

    def hold(self, keys: list[str]) -> float:
        """A batch of these keys is on its way. Returns its share of the shard, if that is known."""
        size = 0
        for key in keys:
            if key not in self._sizes:
                raise ConfigError(
                    "a job needs each sample once, under the key that it was read with, and the "
                    f"pipeline gives {key!r} twice or under another key"
                )
            size += self._sizes.pop(key)
        share = size / self._stamp.size if self._stamp else 0.0
        with self._lock:
            self._holders += 1
            self._share += share
        return share

    def release(self) -> bool:
        """Once for each batch, and once after the last. True for the final call."""
        with self._lock:
            self._holders -= 1
            return not self._holders

    def add(self, results: Results, durable: bool) -> None:
        # A second try that fails leaves what the first one gave.
        kept = {key: self.before[key] for key in results.skipped if key in self.before}
        skipped = {key: why for key, why in results.skipped.items() if key not in kept}
        stored = Results(stored_part(results.rows) | kept, skipped)
        self.journal.add(stored, self._digests([*stored.rows, *skipped]), durable)
        with self._lock:
            self._fresh += len(stored.rows) + len(skipped)
            for label in (each for row in results.rows.values() for each in row.get(COUNT, ())):
                if label in self._counts or len(self._counts) < _MOST_LABELS:
                    self._counts[label] += 1

    def conclude(self, types: Mapping[str, Any]) -> Outcome:
        """Raises BadData if the shard is at fault."""
        task, journal = self.task, self.journal
        if not self.shard.complete:
            raise BadData(next(skip.reason for skip in self.shard.skipped if skip.key is None))
        touched = task.file and file_stamp(task.file) not in (None, self._stamp)
        if touched and self._input.fingerprint(task).get("whole") != self._fingerprint["whole"]:
            raise BadData("the shard changed while it was being read")
        rows = {key: journal.rows[key] for key in self.met if key in journal.rows}
        skipped = self.shard.skipped + [
            Skip("", key, *journal.skipped[key]) for key in self.met if key in journal.skipped
        ]
        details = self._fingerprint | {"reading": self._input.settings()}
        if not task.file:
            details["samples"] = samples_digest(self._digests(list(self.met)))
        if self._input.grows:
            details["digests"] = self._digests(list(self.met))
        with self._folder.writing(one_shard=True):
            if self._record:
                # The journal takes every row over before the old output goes.
                journal.add(Results({}, {}), {}, durable=True)
                journal.flush()
                self._folder.set_aside(task.name)
            self._folder.finish(task, journal, rows, types, skipped, details)
        return self.outcome(rows=len(rows), skipped=len(skipped), counts=self._counts)

    def outcome(self, **details: Any) -> Outcome:
        return Outcome(
            self.task, waited=self.waited, fresh=self._fresh, share=self._share, **details
        )

    def _keeps_earlier(self, key: str, digest: str | None) -> bool:
        known = self._record.digests if self._record else None
        if known is not None and known.get(key) != digest:
            return False
        if key in self._earlier.rows:
            results = Results({key: self._earlier.rows.pop(key)}, {})
        elif key in self._earlier.skipped:
            results = Results({}, {key: self._earlier.skipped[key]})
        else:  # a row that the user has taken out stays out
            return self._record is not None
        self.journal.add(results, self._digests([key]), durable=False)
        return True

    def _digests(self, keys: list[str]) -> dict[str, str]:
        return {key: digest for key in keys if (digest := self.met[key])}
