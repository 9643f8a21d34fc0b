"""From what was asked to what this rank has to do."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ...api.pipeline import Pipeline
from ...core.errors import ConfigError
from ...core.masking import mask, printable
from ...core.urls import local_path
from ...distributed.ranks import find_ranks, variable
from ...io.output.file_names import path_fault
from ...io.output.locations import Location
from ...sidecars.fingerprint import Comparison
from ...sidecars.record import ShardRecord
from ...sources.job_shards import PIECE_MARK, JobShard
from ..folder.description import describe_job, stored_description
from ..folder.folder import Folder
from ..folder.shard_names import ShardNames
from ..folder.state import ShardState, in_threads, shard_state
from ..job_input import JobInput
from .options import RunOptions
from .sinks import Plan, Sink

log = logging.getLogger("streamshards")


class Job(NamedTuple):
    """`pipeline` is the user's, and is recorded. `batches` is that with the job's own stages.

    With `tables_only`, only its subsets and joins are recorded beside the `settings`.
    `reference` is a job that its combination draws on too, and the subfolder for it.
    """

    pipeline: Pipeline
    batches: Pipeline
    sink: Sink
    settings: Mapping[str, Any]
    tables_only: bool = False
    reference: "tuple[Job, str] | None" = None


class RankShare(NamedTuple):
    """`in_array` if the ranks were found among the elements of a Slurm array."""

    rank: int
    world_size: int
    shards: list[JobShard]
    in_array: bool


class Step(NamedTuple):
    """To `update` keeps the rows that still hold. To `replace` needs `overwrite`."""

    action: Literal["keep", "make", "remake", "update", "replace", "fail"]
    note: str | None = None
    state: ShardState = ShardState("new")


def plan_job(job: Job, out: Location, options: RunOptions) -> tuple[Plan, list[JobShard]]:
    """With all the job's shards, under the names that they have in its folder."""
    sink, recipe, names = job.sink, job.pipeline._recipe, ShardNames(out, job.sink.layout)
    listed, stored = names.listed(), stored_description(out)
    was_older = bool(stored and stored.is_older)
    job_input = JobInput(job.batches, listed, was_older)
    arguments = job_input.source.arguments()
    folder = Folder(
        out, describe_job(recipe, arguments, job.settings, sink.layout, job.tables_only)
    )
    sink.check(Plan(sink, folder, job_input, options), job_input.shards)
    folder.adopt(recipe, options.overwrite, anew=options.overwrite and sink.is_cheap)
    finished = [] if listed else names.finished()  # older exports list no shards
    if job_input.source.grows and (finished or folder.job.is_older != was_older):
        known = listed or [*finished, *(shard.name for shard in job_input.shards)]
        job_input = JobInput(job.batches, known, folder.job.is_older)
    with folder.writing():
        shards = names.settle(job_input.shards, {*listed, *finished})
    for shard in shards:
        if shard.url.endswith(f".{sink.layout.format}"):
            output = str(folder.files(shard.name).output)
            if _real_place(output) == _real_place(shard.url):
                raise ConfigError(f"{output} is an input, so name another folder for the output")
    return Plan(sink, folder, job_input, options), shards


def rank_share(everything: list[JobShard], options: RunOptions) -> RankShare:
    rank, world_size = options.rank, options.world_size
    # Ray spreads the work itself, so the variables of whatever started its driver do not count.
    if options.engine == "ray" and rank is None and world_size is None:
        rank, world_size = 0, 1
    elements = variable("SLURM_ARRAY_TASK_COUNT", 1) if rank is None else 1
    rank, world_size, _ = find_ranks(rank, world_size, job=True)
    shards = everything[rank::world_size]
    if elements > 1 and len(everything) == 1:
        # It may be this element's own. If all have the same, they take turns and one does it.
        shards = everything if rank % (world_size // elements) == 0 else []
    elif elements > 1:
        log.warning(
            "as rank %d of %d in a Slurm array, this task takes %d of the %d shards. If each "
            "element has shards of its own, pass --rank 0 --world-size 1",
            *(rank, world_size, len(shards), len(everything)),
        )
    return RankShare(rank, world_size, shards, elements > 1)


def plan_steps(plan: Plan, shards: Sequence[JobShard]) -> dict[JobShard, Step]:
    """Changes nothing. Raises if the folder holds other work, unless `overwrite`."""
    steps = dict(zip(shards, in_threads(lambda shard: _step(plan, shard), shards)))
    others = [printable(str(step.note)) for step in steps.values() if step.action == "replace"]
    if others and not plan.options.overwrite:
        advice = "Name another folder, or pass --overwrite to make these again:"
        raise ConfigError("\n  ".join([f"{plan.folder.path} holds other work. {advice}", *others]))
    for action, note, _ in steps.values():
        if note and action != "fail":
            ending = (
                "it is kept, unless you pass --overwrite" if action == "keep" else "making it again"
            )
            log.warning("%s; %s", printable(note), ending)
    if unchecked := [shard for shard in shards if not steps[shard].state.is_checked]:
        log.warning(
            "%d finished shards, such as %s, are gone or state no version, and are taken to be "
            "unchanged. --overwrite reads those that it can, and redoes any that differ",
            len(unchecked),
            printable(mask(unchecked[0].url)),
        )
    return steps


def current_state(plan: Plan, shard: JobShard, thorough: bool = False) -> ShardState:
    def compare(record: ShardRecord) -> Comparison:
        if record.fingerprint.joined != plan.input.joined(shard):
            return Comparison("differs")
        return plan.input.compare(shard, record, thorough)

    return shard_state(plan.folder.files(shard.name), plan.folder.job.digest, compare)


def _step(plan: Plan, shard: JobShard) -> Step:
    files, options, is_cheap = plan.folder.files(shard.name), plan.options, plan.sink.is_cheap
    if fault := "its path holds a NUL" if "\0" in (shard.path or "") else path_fault(files.path):
        return Step("fail", fault)
    if not is_cheap and (lacking := plan.input.lacking_side_file(shard)):
        return Step("fail", f"there is no {lacking} for this shard")
    if is_cheap and (options.overwrite or shard.reads_once) and not shard.is_gone:
        return Step("remake")
    state = current_state(plan, shard, thorough=options.overwrite)
    if (record := state.record) is None:
        action: Any = {"new": "make", "foreign": "replace"}.get(state.kind, "remake")
        return Step(action, state.fault)
    retries = options.retry_skipped and bool(record.skipped)
    then, now = record.fingerprint.reading, plan.input.reading()
    note = _other_reading(str(files.output), record, now)
    if retries and (then or {}).get("require") == now.get("require"):
        note = None  # other limits are what a second try may need
    if note and is_cheap:
        return Step("remake", note)
    if note and (options.overwrite or (record.skipped and then is not None)):
        return Step("replace", note)
    if state.edited:
        note = f"{state.edited[0]} was changed after this job wrote it"
        if options.overwrite:
            return Step("replace", note)
    if state.kind == "changed":
        if record.fingerprint.joined != plan.input.joined(shard):
            return Step("remake", f"the files that were joined for {files.output} have changed")
        if not (is_cheap or plan.input.source.grows) or _is_another(record, shard):
            made = f"{files.output} was made from {record.shard}"
            return Step("replace", f"{made}, and {mask(shard.url)} is another shard or has changed")
    elif shard.is_gone or shard.reads_once or not (retries or plan.sink.wants_update(files)):
        return Step("keep", note, state)
    return Step("remake" if is_cheap else "update")


def _other_reading(output: str, record: ShardRecord, now: dict[str, Any]) -> str | None:
    if (then := record.fingerprint.reading) is None:
        if now and record.skipped:
            return f"{output} has skips, and may have been read without {now}"
    # Limits that nothing met have made no difference.
    elif then.get("require") != now.get("require") or (then != now and record.skipped):
        return f"{output} was read with {then or 'the defaults'}, and not {now or 'those'}"
    return None


def _is_another(record: ShardRecord, shard: JobShard) -> bool:
    """Whether the input that gave the record is still there, and is another than this one."""
    was, now = (url.rpartition(PIECE_MARK)[0] or url for url in (record.shard, mask(shard.url)))
    return os.path.exists(was) and os.path.realpath(was) != os.path.realpath(now)


def _real_place(url: str) -> str:
    return os.path.realpath(path) if (path := local_path(url)) else mask(url)
