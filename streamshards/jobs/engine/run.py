"""One rank's part of a job, from its plan to its summary."""

import contextlib
import functools
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from ...core.errors import BadData, ConfigError
from ...core.masking import mask
from ...distributed.torchrun import ending_together, meet_other_ranks
from ...io.output.locations import Location, StoreError, location_of
from ...sidecars.names import SCRATCH
from ...sources.job_shards import JobShard
from ..folder.progress import Bar, Heartbeat, Throughput
from ..folder.shard_files import recorded_combined
from ..folder.status import kind_of_skip
from .ending import Combiner, Ending
from .options import RunOptions
from .plan import Job, Step, plan_job, plan_steps, rank_share
from .ray import RayEngine
from .sinks import Outcome
from .summary import JobError, Summary
from .worker import Work, outcomes_of

log = logging.getLogger("streamshards")
_RANKS_NAMED = 16


def run_job(job: Job, out: str | os.PathLike[str], options: RunOptions) -> Summary:
    """Does this rank's shards that are not done. Broken ones raise JobError at the end."""
    with contextlib.ExitStack() as stack:
        if options.rank is None:
            stack.enter_context(ending_together())
        stack.callback(job.sink.function.close)
        run = _RankRun(job, location_of(out), options, stack)
        if not (summary := run.do_shards()).failed:
            run.end()
    if summary.failed:
        raise JobError(summary)
    if summary.remaining:
        log.warning("%s is not finished: %s", run.folder.path, summary.remaining)
    return summary


class _RankRun:
    def __init__(
        self, job: Job, out: Location, options: RunOptions, at_the_end: contextlib.ExitStack
    ) -> None:
        self._at_the_end = at_the_end
        self._plan, self._everything = plan_job(job, out, options)
        self.folder, self._share = self._plan.folder, rank_share(self._everything, options)
        self._summary = Summary(self._share.rank, self._share.world_size)
        self._reference: _RankRun | None = None
        if job.reference:
            self._reference = _RankRun(
                job.reference[0], out / job.reference[1], options, at_the_end
            )
        reference = self._reference._ending if self._reference else None
        self._ending: Ending = Ending(self._plan, self._everything, reference)

    def do_shards(self) -> Summary:
        plan, summary = self._plan, self._summary
        steps = plan_steps(plan, self._share.shards)
        if plan.sink.layout.combines:
            steps |= self._steps_for_combining(steps)
        to_do = {x: step.action == "update" for x, step in steps.items() if _is_work(step)}
        summary.already_done = sum(step.action == "keep" for step in steps.values())
        if any(_takes_away(steps[x]) and self.folder.files(x.name).has_output for x in to_do):
            plan.sink.function.check()
        # A model that does not load must not claim the folder, so that comes second.
        with self._working(outcomes_of, to_do, lambda: self._begin(steps)) as working:
            if to_do:
                self._sum_up(*working)
        if not summary.rows:
            with self.folder.writing():
                self._fail_if_all_skipped([x for x in steps if steps[x].action != "fail"])
        if self._reference:
            other = self._reference.do_shards()
            summary.failed |= other.failed
            summary.skipped += other.skipped
        return summary

    def end(self) -> None:
        """Each rank looks after its last shard, so the one that ends last finds all done."""
        plan, ending, combines = self._plan, self._ending, self._plan.sink.layout.combines
        has_met = combines and plan.options.rank is None and meet_other_ranks("shards")
        with self.folder.writing():
            plan.sink.check_whole(find_finished := functools.cache(ending.finished))
            combiner = ending.combiner(find_finished()) if plan.sink.layout.merged else None
            if not combines:
                if combiner and not combiner.is_whole(plan) and ending.is_current():
                    combiner.finish(plan)
            elif combiner and ending.is_current():
                with contextlib.closing(combiner):
                    self._summary.remaining = self._combine(combiner, has_met)
            else:
                self._summary.remaining = self._waiting_for_shards()

    def _combine(self, combiner: Combiner, has_met: bool) -> str | None:
        """Returns what remains."""
        plan, (rank, world_size, *_) = self._plan, self._share
        if plan.sink.shares_combining and (unmade := combiner.unmade(plan)):
            if self._ending.lacking_scratch(self._everything) and combiner.unmade(plan):
                return self._waiting_for_shards()
            self._ending.withdraw(unless_whole=True)
            to_do = {each: False for each in unmade if each.part % world_size == rank}
            with self._working(combiner, to_do, lambda: combiner.remove_stale(plan)) as working:
                for outcome in working[0]:
                    if outcome.failure:
                        self._note_failure(outcome.shard, outcome.failure)
        if has_met and plan.sink.shares_combining:
            meet_other_ranks("files")
        if has_met and rank:
            return None
        if plan.sink.shares_combining and (unmade := combiner.unmade(plan)):
            ranks = sorted({each.part % world_size for each in unmade})
            more = ", ..." if len(ranks) > _RANKS_NAMED else ""
            named = ", ".join(map(str, ranks[:_RANKS_NAMED])) + more
            return f"{len(unmade)} files are still to be written. Run these ranks again: {named}"
        combiner.finish(plan)
        if not combiner.is_whole(plan):
            return self._waiting_for_shards()
        scratch = self.folder.path / SCRATCH
        for path in scratch.below():
            if not path.endswith(".tmp"):  # which is that of a rank that overwrites
                (scratch / path).remove()
        return None

    def _waiting_for_shards(self) -> str:
        shares = self._plan.sink.shares_combining
        then = "Then run each rank once more" if shares else "The rank that ends last does the rest"
        return f"{self._ending.what_remains()}. {then}"

    @contextlib.contextmanager
    def _working(
        self, work: Work, to_do: Mapping[JobShard, bool], begin: Callable[[], None]
    ) -> Iterator[tuple[Iterator[Outcome], Throughput]]:
        plan, ray = self._plan, None
        heartbeat = Heartbeat(self.folder.path, self._share.rank, self._share.world_size)
        with contextlib.ExitStack() as stack:
            if to_do and plan.options.engine == "ray":
                ray = stack.enter_context(contextlib.closing(RayEngine(plan, heartbeat, work)))
                ray.load(len(to_do), self._at_the_end)
            elif to_do:
                plan.sink.function.load()
            with self.folder.writing():
                begin()
            if not to_do:
                yield iter(()), heartbeat.throughput
                return
            bar = stack.enter_context(contextlib.closing(Bar(len(to_do), plan.options.progress)))
            heartbeat.throughput = throughput = Throughput(bar.show)
            outcomes = ray.run(to_do, throughput) if ray else work(plan, heartbeat, to_do)
            try:
                yield stack.enter_context(contextlib.closing(outcomes)), throughput
            except ConfigError:
                stack.close()
                self.folder.note_refusal()
                raise

    def _steps_for_combining(self, steps: dict[JobShard, Step]) -> dict[JobShard, Step]:
        """If the combined files may have to be made again, so has the scratch that has gone."""
        options = self._plan.options
        if not options.overwrite:
            self._ending.refuse_others()
        kept = [x for x, step in steps.items() if step.action == "keep" and not x.is_gone]
        lacking = self._ending.lacking_scratch(kept)
        may_change = (
            options.overwrite or options.retry_skipped or any(map(_is_work, steps.values()))
        )
        is_needed = lacking and (may_change or not self._ending.is_whole())
        return dict.fromkeys(lacking if is_needed else (), Step("remake"))

    def _begin(self, steps: dict[JobShard, Step]) -> None:
        """Records the job and its shards, and takes away the outputs that are to be made again."""
        folder, share, options, sink = self.folder, self._share, self._plan.options, self._plan.sink
        if share.shards:
            folder.claim(options.overwrite)
            self._plan.input.source.check_cut(folder.shard_names.listed())
            folder.shard_names.enrol(self._everything, share.in_array)
            folder.remove_temporaries()
        if share.in_array and len(self._everything) > 1:
            folder.shard_names.check_array(self._everything)
        has_work = any(map(_is_work, steps.values()))
        if sink.layout.combines or (sink.is_cheap and has_work and options.overwrite):
            self._remove_outdated()
        if sink.layout.merged and (sink.layout.combines or (sink.is_cheap and has_work)):
            self._ending.withdraw(unless_whole=not has_work)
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
        """What other settings gave, and this job does not make again."""
        folder, sink = self.folder, self._plan.sink
        others = set(folder.names()) - {shard.name for shard in self._everything}
        drops_all = sink.layout.combines and self._plan.options.overwrite
        outdated = {name for name in others if drops_all or not self._ending.record(name)}
        for files in map(folder.files, outdated):
            if files.sound_record():
                files.set_aside()
        folder.shard_names.strike_off(outdated)
        for files in recorded_combined(folder.path) if self._plan.options.overwrite else ():
            if (record := files.sound_record()) and record.settings != folder.job.digest:
                files.set_aside()

    def _sum_up(self, outcomes: Iterator[Outcome], throughput: Throughput) -> None:
        summary = self._summary
        for outcome in outcomes:
            if outcome.failure is not None:
                self._note_failure(outcome.shard, outcome.failure)
            elif outcome.done_elsewhere:
                summary.already_done += 1
            else:
                summary.done += 1
                self._ending.done_now.add(outcome.shard)
            summary.rows += outcome.rows
            summary.skipped += outcome.skipped
            summary.counts.update(outcome.counts or {})
            summary.removed.update(outcome.removed or {})
        summary.seconds = time.perf_counter() - throughput.start
        summary.waited_for_data = throughput.waited

    def _fail_if_all_skipped(self, shards: list[JobShard]) -> None:
        """A few bad samples may fill a shard, but no shard is done in a job without a row."""
        if any(
            (record := self._ending.record(x.name)) and record.captions for x in self._everything
        ):
            return
        for shard in shards:
            if (record := self._ending.record(shard.name)) and record.skipped:
                usual = Counter(map(kind_of_skip, record.skipped)).most_common(1)[0][0]
                skip = next(skip for skip in record.skipped if kind_of_skip(skip) == usual)
                reason = (
                    f"all {len(record.skipped)} samples were skipped, such as {skip['key']!r} in "
                    f"stage {skip['stage']}: {skip['reason']}"
                )
                self.folder.files(shard.name).set_aside()
                self.folder.files(shard.name).fail(shard, reason)
                self._note_failure(shard, reason)
                self._summary.done -= shard in self._ending.done_now
                self._summary.already_done -= shard not in self._ending.done_now

    def _note_failure(self, shard: JobShard, reason: str) -> None:
        shown, failed = mask(shard.url), self._summary.failed
        failed[f"{shown} ({shard.name})" if shown in failed else shown] = reason


def _is_work(step: Step) -> bool:
    return step.action not in ("keep", "fail")


def _takes_away(step: Step) -> bool:
    return step.action in ("remake", "replace")
