"""What follows the shards: the files that are made of all their outputs."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

from ...core.errors import BadData, ConfigError
from ...core.masking import mask, printable
from ...io.content_digests import digest
from ...io.listing import natural_order
from ...sidecars.fingerprint import Fingerprint
from ...sidecars.record import ShardRecord
from ...sources.job_shards import JobShard
from ..folder.output_file import OutputFile
from ..folder.progress import Heartbeat
from ..folder.shard_files import ShardFiles, combined_files, merged_files, recorded_combined
from ..folder.state import in_threads, merged_state, parts_digest
from .combination import Combination, Finished, Whole
from .plan import current_state
from .sinks import Outcome, Plan

log = logging.getLogger("streamshards")


class Combiner:
    """Makes files of a job whose shards are all done. Ray sends a copy to each actor."""

    def __init__(self, whole: Whole, parts: Fingerprint) -> None:
        self._whole, self._parts = whole, parts
        self._combination: Combination | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Combiner, (self._whole, self._parts)

    def __call__(
        self, plan: Plan, heartbeat: Heartbeat, to_do: Mapping[JobShard, bool]
    ) -> Generator[Outcome, None, None]:
        """As `outcomes_of`, for some of the `unmade`."""
        with heartbeat.working():
            for each in to_do:
                heartbeat.throughput.on_batch(rows := self._make_combined(plan, each), 0)
                heartbeat.throughput.on_shard(rows, 0)
                heartbeat.note_now_and_then()
                yield Outcome(each)

    def unmade(self, plan: Plan) -> list[JobShard]:
        paths = self._of(plan).paths
        files = (combined_files(plan.folder.path, path) for path in paths)
        made = in_threads(functools.partial(self._is_made, plan), files)
        return [JobShard(x, x, n) for n, (x, is_made) in enumerate(zip(paths, made)) if not is_made]

    def is_whole(self, plan: Plan) -> bool:
        return self._is_made(plan, _last(plan)) and not self.unmade(plan)

    def remove_stale(self, plan: Plan) -> None:
        """So that files of other shards never stand beside new ones."""

        def remove(files: ShardFiles) -> None:
            record = files.sound_record()
            if record and record.fingerprint != self._parts:
                with files.journal.held():
                    if files.sound_record() == record:
                        files.set_aside()

        list(in_threads(remove, recorded_combined(plan.folder.path)))

    def finish(self, plan: Plan) -> None:
        """Makes what is left, and then the file that shows the job to be whole."""

        def write(file: OutputFile) -> int:
            self.remove_stale(plan)
            for each in self.unmade(plan):
                self._make_combined(plan, each)
            if missing := self.unmade(plan):
                raise FileNotFoundError(missing[0].name)
            self._of(plan).write_last(file)
            return 0

        self._make(plan, _last(plan), write)

    def close(self) -> None:
        if self._combination:
            self._combination.close()

    def _of(self, plan: Plan) -> Combination:
        self._combination = self._combination or plan.sink.combination(self._whole)
        return self._combination

    def _is_made(self, plan: Plan, files: ShardFiles) -> bool:
        state = merged_state(files, plan.folder.job.digest, self._parts)
        return state.kind == "done" and not (state.edited and plan.options.overwrite)

    def _make_combined(self, plan: Plan, each: JobShard) -> int:
        write = functools.partial(self._of(plan).write, each.part)
        return self._make(plan, combined_files(plan.folder.path, each.name), write)

    def _make(self, plan: Plan, files: ShardFiles, write: Callable[[OutputFile], int]) -> int:
        output, rows = OutputFile(plan.folder, files, lambda: files.remove_unfinished(())), 0
        # A shard's output goes missing if another rank begins to make it again. That one goes on.
        with plan.folder.writing(), files.journal.held(), contextlib.suppress(FileNotFoundError):
            try:
                if not self._is_made(plan, files):
                    files.set_aside()
                    rows = write(output)
                    output.publish(ShardRecord(plan.folder.job.digest, "", rows, [], self._parts))
            except BadData as error:
                raise ConfigError(f"{files.output}: {error}") from None
            finally:
                output.discard()
        return rows


class Ending:
    """Tells whether all shards are done. `reference` is that of the job's `reference`."""

    def __init__(self, plan: Plan, everything: list[JobShard], reference: "Ending | None") -> None:
        self._plan, self._folder, self._everything = plan, plan.folder, everything
        self._reference = reference
        self.done_now: set[JobShard] = set()

    def record(self, name: str) -> ShardRecord | None:
        files = self._folder.files(name)
        record = files.sound_record() if files.has_output else None
        return record if record and record.settings == self._folder.job.digest else None

    def finished(self) -> Finished | None:
        """Other runs into the folder may have added shards, unless the files combine them."""
        records: dict[str, ShardRecord] = {}
        own = [shard.name for shard in reversed(self._everything)]
        for name, record in zip(own, in_threads(self.record, own)):
            if record is None:
                return None
            # Without what grows with the samples.
            records[name] = dataclasses.replace(
                record, skipped=[], fingerprint=Fingerprint(), loose=None
            )
        if self._plan.sink.layout.combines:
            self.refuse_others()
            return dict(reversed(records.items()))
        if others := self._others():
            log.warning(
                "%s, and they stay a part of it. If they were removed or renamed, name another "
                "folder",
                self._told_of(others),
            )
        return dict(sorted((records | others).items(), key=lambda each: natural_order(each[0])))

    def refuse_others(self) -> None:
        if self._folder.job.layout.merged and (others := self._others()):
            raise ConfigError(
                f"{self._told_of(others)}. Its files draw on all shards at once, so give each run "
                "all of them. Or name another folder, or pass --overwrite to go on without those"
            )

    def combiner(self, finished: Finished | None) -> Combiner | None:
        """None while a shard is left. It goes by the records, and `is_current` by the shards."""
        if finished is None:
            return None
        whole, combining = Whole(self._folder, finished), None
        if self._plan.sink.layout.combines:
            if other := self._reference:
                if (others := other.finished()) is None:
                    return None
                whole = whole._replace(reference=Whole(other._folder, others))
            parts = [_outputs(each.finished) for each in (whole, whole.reference) if each]
            combining = digest(ascii([self._plan.sink.combining, parts]).encode())
        return Combiner(whole, Fingerprint(parts_digest(_outputs(finished)), joined=combining))

    def is_current(self) -> bool:
        others = (x for x in self._everything if x not in self.done_now and not x.reads_once)
        states = in_threads(functools.partial(current_state, self._plan), others)
        is_current = all(state.kind == "done" for state in states)
        return is_current and (not self._reference or self._reference.is_current())

    def is_whole(self) -> bool:
        combiner = self.combiner(self.finished()) if _last(self._plan).has_output else None
        return bool(combiner and combiner.is_whole(self._plan) and self.is_current())

    def withdraw(self, unless_whole: bool) -> None:
        """Takes the last file away, since it would no longer tell the truth."""
        if (last := _last(self._plan)).has_output or last.has("done"):
            with last.journal.held():
                if not (unless_whole and self.is_whole()):
                    last.set_aside()

    def lacking_scratch(self, shards: Iterable[JobShard]) -> list[JobShard]:
        paths = {x: path for x in shards if (path := self._plan.sink.scratch(x.name))}
        states = self._folder.path.states(list(paths.values()))
        return [shard for shard, state in zip(paths, states) if state is None]

    def what_remains(self) -> str:
        names = [shard.name for shard in self._everything]
        left = [
            x for x, found in zip(self._everything, in_threads(self.record, names)) if not found
        ]
        if left := left or self.lacking_scratch(self._everything):
            example = printable(mask(left[0].url))
            return f"{len(left)} of {len(names)} shards are still to be read, such as {example}"
        if self._reference and not self._reference.is_current():
            return self._reference.what_remains()
        return "shards that have changed are still to be read again"

    def _others(self) -> dict[str, ShardRecord]:
        names = set(self._folder.shard_names.finished()) - {x.name for x in self._everything}
        return {name: record for name in sorted(names) if (record := self.record(name))}

    def _told_of(self, others: Mapping[str, ShardRecord]) -> str:
        return (
            f"{self._folder.path} also holds {len(others)} shards that this run was not given, "
            f"such as {printable(next(iter(others.values())).shard)}"
        )


def _last(plan: Plan) -> ShardFiles:
    return merged_files(plan.folder.path, plan.sink.layout)


def _outputs(finished: Finished) -> dict[str, str | None]:
    return {name: record.output for name, record in finished.items()}
