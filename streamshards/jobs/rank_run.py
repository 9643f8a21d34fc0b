"""One rank's part of a job: what is left to do, the doing, and the summary."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator

from ..core.errors import BadData, ConfigError
from ..core.masking import mask
from ..core.urls import local_path
from ..io.output.locations import StoreError
from ..sidecars.record import ShardRecord, name_fault
from .progress import Bar
from .ray_engine import RayEngine
from .review import Review, Verdict
from .shard_work import Outcome
from .share import Share, array_id
from .summary import Summary
from .tally import kind_of_skip
from .task import Task
from .worker import Worker


class RankRun:
    def __init__(
        self, worker: Worker, everything: list[Task], share: Share, overwrite: bool
    ) -> None:
        self._worker, self._folder = worker, worker.folder
        self._everything, self._share, self._overwrite = everything, share, overwrite
        self._summary = Summary(share.rank, share.world_size)
        self._done_now: set[Task] = set()

    def run(self, start_ray: Callable[[], RayEngine] | None, progress: bool) -> Summary:
        worker = self._worker
        self._refuse_inputs_as_outputs()
        unfit = {task: fault for task in self._share.tasks if (fault := self._unfit(task))}
        fit = [task for task in self._share.tasks if task not in unfit]
        verdicts = Review(self._folder, worker.input, self._overwrite, worker.redo).of_all(fit)
        to_do = [task for task in fit if verdicts[task].state not in ("done", "unchecked")]
        updates = {task for task in to_do if verdicts[task].state == "update"}
        self._summary.already_done = len(fit) - len(to_do)
        with contextlib.ExitStack() as stack:
            replaces = (task for task in to_do if verdicts[task].state in ("again", "other"))
            check = getattr(worker.fn, "check", None)
            if check and any(self._folder.files(task.name).has_output for task in replaces):
                check()
            ray = None
            if to_do and start_ray:
                ray = stack.enter_context(contextlib.closing(start_ray()))
                ray.load(len(to_do))
            elif to_do:
                worker.load()
            # Only now: a model that does not load must not claim the folder.
            with self._folder.writing():
                self._begin(verdicts)
                for task, fault in unfit.items():
                    self._folder.files(task.name).fail(task, fault, opened=False)
                    self._note_failure(task, fault)
            if to_do:
                bar = stack.enter_context(contextlib.closing(Bar(len(to_do), progress)))
                outcomes = (
                    ray.run(to_do, updates) if ray else worker.run(to_do, updates, bar.on_batch)
                )
                self._sum_up(stack.enter_context(contextlib.closing(outcomes)), bar)
        if not self._summary.rows:
            with self._folder.writing():
                self._fail_if_all_skipped(fit)
        return self._summary

    def _refuse_inputs_as_outputs(self) -> None:
        def place(url: str) -> str:
            return os.path.realpath(path) if (path := local_path(url)) else mask(url)

        for task in self._everything:
            if task.url.endswith(f".{self._folder.format}"):
                output = str(self._folder.files(task.name).output)
                if place(output) == place(task.url):
                    raise ConfigError(
                        f"{output} is an input, so name another folder for the output"
                    )

    def _begin(self, verdicts: dict[Task, Verdict]) -> None:
        """Records the job, and takes away the outputs that are to be made again."""
        folder, share = self._folder, self._share
        if share.tasks:
            folder.claim(self._worker.input.batch_size, self._overwrite)
            folder.roster.enrol(self._everything, share.in_array)
        if share.in_array and len(self._everything) > 1 and (array := array_id()):
            folder.roster.check_array(self._everything, array)
        for task, verdict in verdicts.items():
            if verdict.state in ("again", "other"):
                folder.set_aside(task.name)
            elif verdict.renewed:
                with contextlib.suppress(OSError, StoreError):  # a finished folder may be read-only
                    folder.files(task.name).write_record(verdict.renewed)

    def _sum_up(self, outcomes: Iterator[Outcome], bar: Bar) -> None:
        summary = self._summary
        for outcome in outcomes:
            if outcome.failure is not None:
                self._note_failure(outcome.task, outcome.failure)
            elif outcome.done_elsewhere:
                summary.already_done += 1
            else:
                summary.done += 1
                self._done_now.add(outcome.task)
            summary.rows += outcome.rows
            summary.skipped += outcome.skipped
            summary.waited_for_data += outcome.waited
            summary.seconds = time.perf_counter() - bar.start
            bar.on_shard(outcome.fresh, outcome.share)
            summary.counts.update(outcome.counts or {})

    def _fail_if_all_skipped(self, tasks: list[Task]) -> None:
        """A few bad samples may fill a shard, but no shard is done in a job without a row."""
        if any(record and record.captions for record in map(self._record, self._everything)):
            return
        for task in tasks:
            if (record := self._record(task)) and record.skipped:
                usual = Counter(map(kind_of_skip, record.skipped)).most_common(1)[0][0]
                skip = next(skip for skip in record.skipped if kind_of_skip(skip) == usual)
                reason = (
                    f"all {len(record.skipped)} samples were skipped, such as {skip['key']!r} in "
                    f"stage {skip['stage']}: {skip['reason']}"
                )
                self._folder.files(task.name).withdraw()
                self._folder.files(task.name).fail(task, reason)
                self._note_failure(task, reason)
                self._summary.done -= task in self._done_now
                self._summary.already_done -= task not in self._done_now

    def _record(self, task: Task) -> ShardRecord | None:
        files = self._folder.files(task.name)
        with contextlib.suppress(BadData):
            record = files.record() if files.has_output else None
            return record if record and record.settings == self._folder.digest else None
        return None

    def _note_failure(self, task: Task, reason: str) -> None:
        shown, failed = mask(task.url), self._summary.failed
        failed[f"{shown} ({task.name})" if shown in failed else shown] = reason

    def _unfit(self, task: Task) -> str | None:
        if "\0" in (task.path or ""):
            return "its path holds a NUL"
        return name_fault(task.name, f".{self._folder.format}") or self._worker.input.lacks(task)
