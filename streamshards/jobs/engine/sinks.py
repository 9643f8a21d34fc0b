"""Where a job's results go. A new kind of job is a `Sink` and a `StoredShard`."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ...core.errors import BadData, ConfigError, Skip
from ...core.masking import mask
from ...io.content_digests import digest, file_stamp
from ...io.output.locations import Location
from ...runtime.epoch_run import Shard
from ...sidecars.fingerprint import sample_digest, samples_digest
from ...sidecars.record import ShardRecord
from ...sources.job_shards import JobShard
from ...sources.parts.seeking import Entry
from ..folder.description import Layout, stored_description
from ..folder.folder import Folder
from ..folder.journal import Journal, Results
from ..folder.output_file import OutputFile
from ..folder.shard_files import ShardFiles
from ..folder.state import shard_state
from ..job_input import JobInput
from .calls import JobFunction
from .combination import Combination, Finished, Whole
from .options import RunOptions


class Plan(NamedTuple):
    """What all shards of a run share."""

    sink: "Sink"
    folder: Folder
    input: JobInput
    options: RunOptions


class Outcome(NamedTuple):
    shard: JobShard
    rows: int = 0
    skipped: int = 0
    failure: str | None = None
    done_elsewhere: bool = False
    counts: Counter[str] | None = None
    removed: Counter[str] | None = None


class Sink(ABC):
    """One kind of output. Ray sends a copy to each actor."""

    layout: Layout
    function = JobFunction()
    # Making a shard again costs no more than reading it. So it follows a changed input where
    # others refuse, and `overwrite` makes every shard anew.
    is_cheap: ClassVar[bool] = False
    # Where `layout.combines`: whether the ranks share those files, and what they alone depend on.
    shares_combining: ClassVar[bool] = False
    combining: Any = None

    @abstractmethod
    def writer(self, plan: Plan, shard: JobShard, update: bool) -> "StoredShard":
        """With `update`, the shard has an output, of which most still holds."""

    def check(self, plan: Plan, shards: Sequence[JobShard]) -> None:  # noqa: B027
        """May refuse the folder or the shards, before any work."""

    def wants_update(self, files: ShardFiles) -> bool:
        return False

    def check_whole(self, finished: Callable[[], Finished | None]) -> None:  # noqa: B027
        """May refuse the result. `finished` gives None while any shard is left."""

    def merge(self, folder: Folder, finished: Finished, file: Any) -> None:
        """Writes `layout.merged`."""
        raise NotImplementedError(f"{type(self).__name__} names a merged file, and has no merge")

    def combination(self, whole: Whole) -> Combination:
        """A sink whose `layout.combines` has one of its own."""
        return _Merge(self, whole)

    def scratch(self, name: str) -> str | None:
        """The path of a file in SCRATCH that the shard leaves for the combination."""
        return None


class _Merge(Combination):
    def __init__(self, sink: Sink, whole: Whole) -> None:
        self._sink, self._whole = sink, whole

    def write_last(self, file: Any) -> None:
        self._sink.merge(self._whole.folder, self._whole.finished, file)


def refuse_strangers(out: Location, kind: str) -> None:
    """For a job whose file names could be those of the user's own files."""
    has_files = not stored_description(out) and any(path[0] != "." for path in out.below())
    if has_files and not stored_description(out):  # another rank may just have begun
        raise ConfigError(f"{out} holds files that are not {kind}'s; name another folder")


class ShardWriter(ABC):
    """One shard on its way through a job. It is made before the shard is read."""

    def __init__(self, shard: JobShard) -> None:
        self.shard, self.reading = shard, Shard(shard.url)

    def wants(self, entry: Entry) -> bool:
        """Is asked for each sound sample, in their order, before any stage has seen it."""
        return True

    def begin(self) -> Outcome | None:
        """An outcome settles the shard at once."""
        return None

    @abstractmethod
    def add(self, batch: Any) -> None:
        """Runs in as many threads at once as the run's `concurrency`."""

    @property
    def must_wait(self) -> bool:
        """Whether it is to be finished only once this turns false, or all shards are read."""
        return False

    @abstractmethod
    def finish(self) -> Outcome:
        """Here and in `begin` and `add`, BadData fails the shard."""

    def fail(self, reason: str) -> Outcome:
        return Outcome(self.shard, failure=reason)

    def flush(self) -> None:  # noqa: B027
        """Is called every second."""

    def close(self) -> None:  # noqa: B027
        """Is called however it ends."""


class StoredShard(ShardWriter):
    """Locks the shard, knows it again, and records its output.

    A subclass writes to `output` and counts `rows`, in `add` and in `complete`.
    """

    def __init__(self, plan: Plan, shard: JobShard, update: bool) -> None:
        super().__init__(shard)
        self.plan, self.files = plan, plan.folder.files(shard.name)
        self._stamp = file_stamp(shard.file) if shard.file else None
        self._fingerprint = plan.input.fingerprint(shard)
        self.journal = Journal(self.files.journal, plan.folder.job, shard, self._fingerprint)
        self.earlier = self.files.record() if update and self.files.has_output else None
        self.output = OutputFile(
            plan.folder, self.files, lambda: self.journal.announce([self.files.path])
        )
        # The keys in their order. Only a tar file is known ahead, so all else has their digests.
        self.met: dict[str, str | None] = {}
        self.rows, self.counts = 0, Counter[str]()
        self.flags: dict[str, dict[str, int]] = {}
        self.removed_before = Counter[str]()  # of the samples that are not read again
        self._loose: dict[str, str | None] = {}
        self._found: dict[str, set[str]] = {}  # the files that were in their way
        self._lock = contextlib.ExitStack()

    def wants(self, entry: Entry) -> bool:
        if entry.key not in self.met:
            self.met[entry.key] = None if self._stamp else sample_digest(entry)
        return True

    def begin(self) -> Outcome | None:
        with self.plan.folder.writing(one_shard=True):
            self._lock.enter_context(self.journal.held())
            if self._is_made_meanwhile():
                return self._made_meanwhile()
            if self.journal.was_there:
                self.files.remove_unfinished(self.journal.announced())
        return None

    def complete(self) -> None:
        """Is called once all batches of a sound shard are added."""

    def skip(self, key: str, stage: str, reason: str) -> None:
        self.reading.skipped.append(Skip("", key, stage, reason))

    def write_loose(self, inside: str, contents: Mapping[str, bytes]) -> None:
        """Further files of the shard, by their names in a subfolder."""
        folder, contents = self.plan.folder, {f"{inside}/{x}": y for x, y in contents.items()}
        with folder.writing(one_shard=True):
            if inside not in self._found:
                self._found[inside] = {f"{inside}/{x}" for x in (folder.path / inside).below()}
            for path, data in contents.items():
                if path in self._found[inside]:
                    self.files.make_room(path, digest(data))
                self._loose[path] = digest(data)
            self.journal.announce(list(contents))
            self.journal.flush()
            for path, data in contents.items():
                (folder.path / path).write(data)

    def finish(self) -> Outcome:
        if self._is_made_meanwhile():  # a store has no locks
            self.journal.remove()
            return self._made_meanwhile()
        shard, job_input, fingerprint = self.shard, self.plan.input, self._fingerprint
        if not self.reading.complete:
            raise BadData(next(skip.reason for skip in self.reading.skipped if skip.key is None))
        is_touched = shard.file and file_stamp(shard.file) not in (None, self._stamp)
        if is_touched and job_input.fingerprint(shard).whole != fingerprint.whole:
            raise BadData("the shard changed while it was being read")
        self.complete()
        if not self._stamp:
            digests = {key: digest for key, digest in self.met.items() if digest}
            fingerprint = dataclasses.replace(
                fingerprint,
                samples=samples_digest(digests),
                digests=digests if job_input.source.grows else None,
            )
        skips, removed = self.reading.skipped, self.reading.removed
        record = ShardRecord(
            self.plan.folder.job.digest,
            mask(shard.url),
            self.rows,
            [{"key": str(x.key), "stage": x.stage, "reason": x.reason} for x in skips],
            fingerprint,
            loose=self._loose or None,
            flags=self.flags or None,
            removed=dict(removed + self.removed_before) or None,
        )
        with self.plan.folder.writing(one_shard=True):
            if self.earlier:
                # The journal takes every row over before the old output goes.
                self.journal.add(Results({}, {}), {}, durable=True)
                self.journal.flush()
                self.files.set_aside()
            self.output.publish(record)
            self.files.forget_failure()
            self.journal.remove()
        return Outcome(shard, self.rows, len(skips), counts=self.counts, removed=removed)

    def fail(self, reason: str) -> Outcome:
        self.output.discard()
        with self.plan.folder.writing():
            self.files.remove_unfinished(self._loose)
            self.files.fail(self.shard, reason, bool(self.met) or len(self.reading.skipped) > 1)
        return super().fail(reason)

    def flush(self) -> None:
        with self.plan.folder.writing():
            self.journal.flush()

    def close(self) -> None:
        self.output.discard()
        with self.plan.folder.writing():
            self._lock.close()

    def _is_made_meanwhile(self) -> bool:
        if not self.files.has_output:
            return False
        record = self.files.sound_record()
        return record != self.earlier if record else not self.output.is_begun

    def _made_meanwhile(self) -> Outcome:
        shard, plan = self.shard, self.plan
        if shard.reads_once:
            return Outcome(shard, failure="another job has just made an output of its name")
        state = shard_state(
            self.files, plan.folder.job.digest, lambda x: plan.input.compare(shard, x, False)
        )
        if state.kind == "done":
            return Outcome(shard, done_elsewhere=True)
        return Outcome(shard, failure=f"another job got there first: {state.fault or shard.name}")
