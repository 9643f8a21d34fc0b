"""Sums up a folder, for `streamshards status`."""

import os
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from ...api.pipeline import Pipeline
from ...api.starters import manifest, parquet, shards, source
from ...core.errors import ConfigError
from ...core.urls import ShardUrl, as_path, is_shard_name, is_table_name, local_path, stem
from ...io.output.locations import Location
from ...sidecars.fingerprint import Comparison, Fingerprint
from ...sidecars.record import ShardRecord
from ...sources.image_folder import ImageFolder
from ...sources.job_shards import PIECE_MARK, PIECES
from ..job_input import JobInput
from .description import Description
from .progress import ranks_and_pace
from .shard_files import files_of, merged_files, recorded_combined
from .shard_names import ShardNames
from .state import ShardState, in_threads, merged_state, parts_digest, shard_state

_NUMBER = re.compile(r"(?!^[45][0-9]{2} )(?<![0-9])[0-9][0-9,]*")  # but not an HTTP status


def job_status(folder: Location, job: Description, names: Iterable[str]) -> dict[str, Any]:
    """The unsound shards are among the remaining, and the edited ones among the done."""
    inputs = _LocalInputs(folder, job)

    def look(name: str) -> tuple[str, ShardState, dict[str, str] | None, bool]:
        files = files_of(folder, job.layout, name)
        state = shard_state(files, job.digest, lambda record: inputs.compare(name, record))
        if state.kind == "done":
            return name, state, None, False
        return name, state, files.failure(), files.has("journal")

    captions = remaining = begun = 0
    done, failed, unsound, edited = {}, {}, dict[str, str](), list[str]()
    skips, removed = Counter[str](), Counter[str]()
    flags: dict[str, Counter[str]] = defaultdict(Counter)
    for name, state, failure, is_begun in in_threads(look, names):
        if state.kind == "done" and (record := state.record):
            done[name] = record.output
            captions += record.captions
            skips.update(map(kind_of_skip, record.skipped))
            removed.update(record.removed or {})
            edited += state.edited
            for field, counts in (record.flags or {}).items():
                flags[field].update(counts)
        elif failure:
            failed[name] = failure
        else:
            remaining, begun = remaining + 1, begun + is_begun
            unsound |= {name: state.fault} if state.fault else {}
    unsound |= inputs.new_pieces
    remaining += len(inputs.new_pieces)
    count = len(done) + len(failed) + remaining
    if job.layout.merged and (captions or job.layout.combines) and not (remaining or failed):
        for path, state in _merged_states(folder, job, done):
            edited += state.edited
            unsound |= {path: state.fault} if state.fault else {}
        remaining = len(unsound) if job.layout.combines else 0
    return {
        "settings": {**(job.pipeline or {}), **job.settings},
        "shards": count,
        "done": len(done),
        "failed": failed,
        "remaining": remaining,
        "begun": begun,
        "unsound": unsound,
        "edited": edited,
        "captions": captions,
        "skipped": dict(skips.most_common()),
        "removed": dict(removed.most_common()),
        "flags": {
            field: {flag: {"count": n, "rate": n / captions} for flag, n in counts.most_common()}
            for field, counts in flags.items()
        },
        **ranks_and_pace(folder, remaining),
    }


def _merged_states(
    folder: Location, job: Description, outputs: dict[str, str | None]
) -> Iterator[tuple[str, ShardState]]:
    """Of the files that are made of all outputs. The last one speaks for those not made yet."""
    parts, combined = Fingerprint(parts_digest(outputs)), recorded_combined(folder)
    states = in_threads(lambda files: merged_state(files, job.digest, parts), combined)
    for files, state in zip(combined, states):
        yield files.path, state if state.kind == "damaged" else state._replace(fault=None)
    state = merged_state(last := merged_files(folder, job.layout), job.digest, parts)
    is_made = state.kind == "done" or (job.pipeline is None and last.has_output)
    what = "the files that draw on all shards are" if job.layout.combines else f"{last.output} is"
    fault = None if is_made else f"{what} not made of these shards yet; run the job again"
    yield last.path, state._replace(fault=fault)


def kind_of_skip(skip: dict[str, str]) -> str:
    """The reason without what is particular to the sample."""
    reason = re.sub(r"""b?(?<!\w)'.*'|b'.*'|b?".*"|\(.*\)""", "...", skip["reason"])
    return f"{skip['stage']}: {_NUMBER.sub('N', reason)}"


class _LocalInputs:
    """Opens again what the records name. Only a run can tell of anything that is not local."""

    def __init__(self, folder: Location, job: Description) -> None:
        self.new_pieces: dict[str, str] = {}
        self._names, self._is_older = ShardNames(folder, job.layout), job.is_older
        self._arguments = job.source or job.settings
        self._growing: dict[tuple[str, str], JobInput] = {}
        self._lock = threading.Lock()

    def compare(self, name: str, record: ShardRecord) -> Comparison:
        (prefix, is_piece, number), then = name.rpartition(f"{PIECES}/"), record.fingerprint
        path = record.shard.rpartition(PIECE_MARK)[0] if is_piece else ""
        try:
            if os.path.exists(path):
                found, part = self._pieces(path, prefix), int(number)
            elif not os.path.isfile(path := local_path(record.shard) or "") or not os.path.isabs(
                path
            ):
                return Comparison("unknown")
            elif then.whole or (is_shard_name(path) and not then.samples):
                found, part = JobInput(shards([ShardUrl(record.shard)])), 0
            elif self._arguments.get("kind") == "parquet" and is_table_name(path):
                options = self._among("key", "columns")
                found, part = JobInput(parquet([ShardUrl(record.shard)], **options)), 0
            else:
                return Comparison("unknown")
        except ConfigError:  # such as for a folder that no longer holds an image
            return Comparison("differs")
        return found.compare(found.shards[part]._replace(name=name), record, thorough=False)

    def _pieces(self, path: str, prefix: str) -> JobInput:
        with self._lock:
            if (path, prefix) not in self._growing:
                own = {x for x in self._names.all() if x.startswith(f"{prefix}{PIECES}/")}
                known = [f"{stem(as_path(path))}{name.removeprefix(prefix)}" for name in own]
                found = JobInput(self._pipeline(path), known, self._is_older)
                for shard in found.shards if os.path.isfile(path) else ():
                    if (name := f"{prefix}{PIECES}/{shard.part:05d}") not in own:
                        self.new_pieces[name] = f"{shard.url} is new"
                self._growing[path, prefix] = found
            return self._growing[path, prefix]

    def _pipeline(self, path: str) -> Pipeline:
        if os.path.isdir(path):
            return source(ImageFolder(path))
        return manifest([ShardUrl(path)], **self._among("key", "files"))

    def _among(self, *names: str) -> dict[str, Any]:
        return {name: self._arguments[name] for name in names if name in self._arguments}
