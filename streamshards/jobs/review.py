"""Decides which shards are done, by holding each against its record."""

import dataclasses
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

from ..core.errors import BadData, ConfigError
from ..core.masking import mask, printable
from ..sidecars.record import ShardRecord
from .folder import Folder
from .job_input import JobInput
from .shard_files import ShardFiles
from .splitting import PART_MARK
from .task import Task

log = logging.getLogger("streamshards")
_THREADS = 8


class Verdict(NamedTuple):
    """`other` is an output of other work, which only `overwrite` replaces.

    An output to `update` keeps the rows that still hold.
    """

    state: Literal["new", "again", "update", "other", "done", "unchecked"]
    note: str | None = None
    renewed: ShardRecord | None = None  # with what the check has learnt, for the next one


@dataclasses.dataclass
class Review:
    folder: Folder
    input: JobInput
    overwrite: bool
    redo: Callable[[dict[str, Any]], Any] | None = None

    def of_all(self, tasks: list[Task]) -> dict[Task, Verdict]:
        """Changes nothing. Raises if the folder holds other work, unless `overwrite`."""
        pool = ThreadPoolExecutor(_THREADS)
        try:
            verdicts = dict(zip(tasks, pool.map(self.of, tasks)))
        finally:
            pool.shutdown(cancel_futures=True)
        others = [printable(str(v.note)) for v in verdicts.values() if v.state == "other"]
        if others and not self.overwrite:
            advice = "Name another folder, or pass --overwrite to make these again:"
            raise ConfigError(
                "\n  ".join([f"{self.folder.path} holds other work. {advice}", *others])
            )
        for verdict in verdicts.values():
            if verdict.note:
                again = "; making it again" if verdict.state in ("again", "other") else ""
                log.warning("%s%s", printable(verdict.note), again)
        if unchecked := [task for task in tasks if verdicts[task].state == "unchecked"]:
            log.warning(
                "%d finished shards, such as %s, are gone or state no version, and are taken to be "
                "unchanged. --overwrite reads those that it can, and redoes any that differ",
                len(unchecked),
                printable(mask(unchecked[0].url)),
            )
        return verdicts

    def of(self, task: Task) -> Verdict:
        files = self.folder.files(task.name)
        if not files.has_output:
            lost = files.has("done") and not files.has("journal")
            return Verdict("again", f"{files.output} is missing") if lost else Verdict("new")
        try:
            record = files.record()
        except BadData as error:
            return Verdict("other", str(error))
        try:
            edited = files.is_edited(record)
        except BadData as error:
            return Verdict("again", str(error))
        if record is None:
            return Verdict("other", f"{files.output} was not made by this job")
        if record.settings != self.folder.digest:
            return Verdict("again")
        note = self._other_reading(files, record)
        if note and (self.overwrite or (record.skipped and record.reading is not None)):
            return Verdict("other", note)
        if edited:
            note = f"{files.output} was changed after this job wrote it"
            if self.overwrite:
                return Verdict("other", note)
        if record.joined != self.input.joined(task):
            return Verdict("again", f"the files that were joined for {files.output} have changed")
        verdict = self._against_shard(task, record)
        redo = None if task.is_gone or task.reads_once or verdict.state == "other" else self.redo
        if redo and any(map(redo, files.rows().values())):
            verdict = Verdict("update")
        if verdict.state == "update":
            return verdict
        if verdict.state == "other":
            made = f"{files.output} was made from {record.shard}"
            return Verdict("other", f"{made}, and {mask(task.url)} is another shard or has changed")
        return verdict._replace(note=note and f"{note}; it is kept, unless you pass --overwrite")

    def _other_reading(self, files: ShardFiles, record: ShardRecord) -> str | None:
        then, now = record.reading, self.input.settings()
        if then is None:
            if now and record.skipped:
                return f"{files.output} has skips, and may have been read without {now}"
        # Limits that nothing met have made no difference.
        elif then.get("require") != now.get("require") or (then != now and record.skipped):
            return (
                f"{files.output} was read with {then or 'the defaults'}, and not {now or 'those'}"
            )
        return None

    def _against_shard(self, task: Task, record: ShardRecord) -> Verdict:
        if task.is_gone:
            return Verdict("unchecked")
        if task.reads_once:
            if self.overwrite:
                return Verdict("other")
            if record.reading is None:
                return Verdict("unchecked")
            same = record.samples is not None and self.input.read_again(task) == record.samples
            return Verdict("done" if same else "other")
        if record.reading is None and not (task.file and record.whole):
            if task.old_source() not in (None, record.source):
                return Verdict("other")
            # An older record cannot tell more, but from now on it will.
            found = self.input.fingerprint(task) if task.file else None
            return Verdict("done", None, dataclasses.replace(record, **found) if found else None)
        if not task.file and task.source() != record.source:
            return Verdict("other")
        version = self.input.version(task)
        if version is not None and version == record.version:
            return Verdict("done")
        if task.file and record.whole:
            same = not record.contradicts(task.file, self.input.limits, to_the_end=True)
        elif task.file:  # it was a stream when it was read
            same = record.samples is not None and self.input.read_again(task) == record.samples
            version = None
        elif (version or self.overwrite) and (samples := self.input.read_again(task)):
            same = samples == record.samples
            if not same and self.input.grows and not _is_elsewhere(record, task):
                return Verdict("update")
        else:
            return Verdict("unchecked")
        renewed = dataclasses.replace(record, version=version) if version else None
        return Verdict("done", None, renewed) if same else Verdict("other")


def _is_elsewhere(record: ShardRecord, task: Task) -> bool:
    """Whether the input that gave the record is still there, and is another than this one."""
    was, now = (url.rpartition(PART_MARK)[0] for url in (record.shard, mask(task.url)))
    return os.path.exists(was) and os.path.realpath(was) != os.path.realpath(now)
