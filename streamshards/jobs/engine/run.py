"""One rank's part of a job, from its plan to its summary."""

import contextlib
import functools
import logging
import os
import time
from collections import Counter
from collections.abc import Iterator

from ...core.errors import BadData, ConfigError
from ...core.masking import mask, printable
from ...distributed.torchrun import ending_together
from ...io.listing import natural_order
from ...io.output.locations import StoreError, location_of
from ...sidecars.fingerprint import Fingerprint
from ...sidecars.record import ShardRecord
from ...sources.job_shards import JobShard
from ..folder.progress import Bar, Heartbeat, Throughput
from ..folder.shard_files import merged_files
from ..folder.state import in_threads, merged_state, parts_digest
from ..folder.status import kind_of_skip
from .options import RunOptions
from .plan import Job, Step, current_state, plan_job, plan_steps, rank_share
from .ray import RayEngine
from .sinks import Finished, Outcome, OutputFile, Plan
from .summary import JobError, Summary
from .worker import outcomes_of

log = logging.getLogger("streamshards")


def run_job(job: Job, out: str | os.PathLike[str], options: RunOptions) -> Summary:
    """Does this rank's shards that are not done. Broken ones raise JobError at the end."""
    with contextlib.ExitStack() as stack:
        if options.rank is None:
            stack.enter_context(ending_together())
        stack.callback(job.sink.function.close)
        summary = _RankRun(*plan_job(job, location_of(out), options)).run()
    if summary.failed:
        raise JobError(summary)
    return summary


class _RankRun:
    def __init__(self, plan: Plan, everything: list[JobShard]) -> None:
        self._plan, self._folder, self._everything = plan, plan.folder, everything
        self._share = rank_share(everything, plan.options)
        self._summary = Summary(self._share.rank, self._share.world_size)
        self._merged = merged_files(plan.folder.path, plan.sink.layout)
        self._done_now: set[JobShard] = set()

    def run(self) -> Summary:
        plan, folder, function = self._plan, self._folder, self._plan.sink.function
        steps = plan_steps(plan, self._share.shards)
        to_do = {x: step.action == "update" for x, step in steps.items() if _is_work(step)}
        self._summary.already_done = sum(step.action == "keep" for step in steps.values())
        if any(_takes_away(steps[x]) and folder.files(x.name).has_output for x in to_do):
            function.check()
        heartbeat = Heartbeat(folder.path, self._share.rank, self._share.world_size)
        with contextlib.ExitStack() as stack:
            ray = None
            if to_do and plan.options.engine == "ray":
                ray = stack.enter_context(contextlib.closing(RayEngine(plan, heartbeat)))
                ray.load(len(to_do))
            elif to_do:
                function.load()
            # Only now: a model that does not load must not claim the folder.
            with folder.writing():
                self._begin(steps)
            if to_do:
                bar = stack.enter_context(
                    contextlib.closing(Bar(len(to_do), plan.options.progress))
                )
                heartbeat.throughput = throughput = Throughput(bar.show)
                outcomes = (
                    ray.run(to_do, throughput) if ray else outcomes_of(plan, heartbeat, to_do)
                )
                try:
                    self._sum_up(stack.enter_context(contextlib.closing(outcomes)), throughput)
                except ConfigError:
                    stack.close()
                    folder.note_refusal()
                    raise
        with folder.writing():
            if not self._summary.rows:
                self._fail_if_all_skipped([x for x in steps if steps[x].action != "fail"])
            if not self._summary.failed:
                self._end()
        return self._summary

    def _begin(self, steps: dict[JobShard, Step]) -> None:
        """Records the job and its shards, and takes away the outputs that are to be made again."""
        folder, share, options = self._folder, self._share, self._plan.options
        if share.shards:
            folder.claim(options.overwrite)
            self._plan.input.source.check_cut(folder.shard_names.listed())
            folder.shard_names.enrol(self._everything, share.in_array)
            folder.remove_temporaries()
        if share.in_array and len(self._everything) > 1:
            folder.shard_names.check_array(self._everything)
        if self._plan.sink.is_cheap and any(map(_is_work, steps.values())):
            if self._merged.has_output or self._merged.has("done"):
                with self._merged.journal.held():
                    self._merged.set_aside()  # it would no longer tell the truth
            if options.overwrite:
                self._remove_outdated()
        for shard, step in steps.items():
            files = folder.files(shard.name)
            if step.action == "fail":
                files.fail(shard, str(step.note), opened=False)
                self._note_failure(shard, str(step.note))
            elif _takes_away(step):
                with contextlib.suppress(BadData), folder.writing(one_shard=True):
                    files.set_aside()
            elif step.state.renewed:
                with contextlib.suppress(OSError, StoreError):  # a finished folder may be read-only
                    files.write_record(step.state.renewed)

    def _remove_outdated(self) -> None:
        """The shards that other settings gave, and that this job does not make again."""
        others = set(self._folder.names()) - {shard.name for shard in self._everything}
        outdated = {name for name in others if not self._record(name)}
        for files in map(self._folder.files, outdated):
            if files.sound_record():
                files.set_aside()
        self._folder.shard_names.strike_off(outdated)

    def _sum_up(self, outcomes: Iterator[Outcome], throughput: Throughput) -> None:
        summary = self._summary
        for outcome in outcomes:
            if outcome.failure is not None:
                self._note_failure(outcome.shard, outcome.failure)
            elif outcome.done_elsewhere:
                summary.already_done += 1
            else:
                summary.done += 1
                self._done_now.add(outcome.shard)
            summary.rows += outcome.rows
            summary.skipped += outcome.skipped
            summary.counts.update(outcome.counts or {})
        summary.seconds = time.perf_counter() - throughput.start
        summary.waited_for_data = throughput.waited

    def _fail_if_all_skipped(self, shards: list[JobShard]) -> None:
        """A few bad samples may fill a shard, but no shard is done in a job without a row."""
        if any((record := self._record(x.name)) and record.captions for x in self._everything):
            return
        for shard in shards:
            if (record := self._record(shard.name)) and record.skipped:
                usual = Counter(map(kind_of_skip, record.skipped)).most_common(1)[0][0]
                skip = next(skip for skip in record.skipped if kind_of_skip(skip) == usual)
                reason = (
                    f"all {len(record.skipped)} samples were skipped, such as {skip['key']!r} in "
                    f"stage {skip['stage']}: {skip['reason']}"
                )
                self._folder.files(shard.name).set_aside()
                self._folder.files(shard.name).fail(shard, reason)
                self._note_failure(shard, reason)
                self._summary.done -= shard in self._done_now
                self._summary.already_done -= shard not in self._done_now

    def _end(self) -> None:
        """Each rank looks after its last shard, so the one that ends last finds all done."""
        plan, files, find_finished = self._plan, self._merged, functools.cache(self._finished)
        plan.sink.check_whole(find_finished)
        if not files.path or (finished := find_finished()) is None:
            return
        job = self._folder.job.digest
        parts = parts_digest({name: record.output for name, record in finished.items()})
        if merged_state(files, job, parts).kind == "done":
            return
        others = (x for x in self._everything if x not in self._done_now and not x.reads_once)
        if any(x.kind != "done" for x in in_threads(lambda x: current_state(plan, x), others)):
            return
        output = OutputFile(self._folder, files, lambda: files.remove_unfinished(()))
        # A shard's output goes missing if another rank begins to make it again. That one merges.
        with files.journal.held(), contextlib.suppress(FileNotFoundError):
            try:
                if merged_state(files, job, parts).kind != "done":
                    files.set_aside()
                    plan.sink.merge(self._folder, finished, output)
                    output.publish(ShardRecord(job, "", 0, [], Fingerprint(parts)))
            except BadData as error:
                raise ConfigError(f"{files.output}: {error}") from None
            finally:
                output.discard()

    def _finished(self) -> Finished | None:
        """Other runs into the folder may have added shards of their own."""
        records: dict[str, ShardRecord] = {}
        own = [shard.name for shard in reversed(self._everything)]
        for name, record in zip(own, in_threads(self._record, own)):
            if record is None:
                return None
            records[name] = record
        for name in set(self._folder.shard_names.finished()) - records.keys():
            records |= {name: record} if (record := self._record(name)) else {}
        if others := sorted(records.keys() - own):
            log.warning(
                "%s also holds %d shards that this run was not given, such as %s, and they stay a "
                "part of it. If they were removed or renamed, name another folder",
                *(self._folder.path, len(others), printable(records[others[0]].shard)),
            )
        return {name: records[name] for name in sorted(records, key=natural_order)}

    def _record(self, name: str) -> ShardRecord | None:
        files = self._folder.files(name)
        record = files.sound_record() if files.has_output else None
        return record if record and record.settings == self._folder.job.digest else None

    def _note_failure(self, shard: JobShard, reason: str) -> None:
        shown, failed = mask(shard.url), self._summary.failed
        failed[f"{shown} ({shard.name})" if shown in failed else shown] = reason


def _is_work(step: Step) -> bool:
    return step.action not in ("keep", "fail")


def _takes_away(step: Step) -> bool:
    return step.action in ("remake", "replace")
