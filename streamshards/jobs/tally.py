"""Sums up a folder, for `streamshards status`."""

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ..core.errors import BadData
from ..core.limits import DEFAULT_LIMITS
from ..core.urls import local_path
from ..sidecars.record import ShardRecord
from ..sidecars.rows import Rows
from .shard_files import ShardFiles

FLAGS = "_flags"
_THREADS = 16
_NUMBER = re.compile(r"(?!^[45][0-9]{2} )(?<![0-9])[0-9][0-9,]*")  # but not an HTTP status


class _Finding(NamedTuple):
    files: ShardFiles
    record: ShardRecord | None  # if the shard is done
    is_edited: bool
    fault: str | None = None
    failure: dict[str, str] | None = None
    is_begun: bool = False


def tally(shards: Iterable[ShardFiles], settings: str) -> dict[str, Any]:
    """The unsound shards are among the remaining, and the edited ones among the done."""
    done = captions = remaining = begun = 0
    failed, edited = {}, []
    unsound: dict[str, str] = {}
    skips: Counter[str] = Counter()
    flags: dict[str, Counter[str]] = defaultdict(Counter)
    for files, record, is_edited, fault, failure, is_begun in _findings(shards, settings):
        if record:
            done += 1
            for field, counts in (record.flags or {}).items():
                flags[field].update(counts)
            captions += record.captions
            skips.update(map(kind_of_skip, record.skipped))
            edited += [str(files.output)] if is_edited else []
        elif failure:
            failed[files.name] = failure
        else:
            remaining += 1
            begun += is_begun
            unsound |= {files.name: fault} if fault else {}
    return {
        "shards": done + len(failed) + remaining,
        "done": done,
        "failed": failed,
        "remaining": remaining,
        "begun": begun,
        "unsound": unsound,
        "edited": edited,
        "captions": captions,
        "skipped": dict(skips.most_common()),
        "flags": {
            field: {flag: {"count": n, "rate": n / captions} for flag, n in counts.most_common()}
            for field, counts in flags.items()
        },
    }


def count_flags(rows: Rows) -> dict[str, dict[str, int]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows.values():
        for column, value in row.items():
            if column.endswith(FLAGS) and isinstance(value, list):
                counts[column.removesuffix(FLAGS)].update(map(str, value))
    return {field: dict(each) for field, each in counts.items()}


def kind_of_skip(skip: dict[str, str]) -> str:
    """The reason without what is particular to the sample."""
    reason = re.sub(r"""b?(?<!\w)'.*'|b'.*'|b?".*"|\(.*\)""", "...", skip["reason"])
    return f"{skip['stage']}: {_NUMBER.sub('N', reason)}"


def _findings(shards: Iterable[ShardFiles], settings: str) -> Iterator[_Finding]:
    """Several at a time, since each takes a few requests to a store."""
    shards, look = iter(shards), functools.partial(_look, settings=settings)
    with ThreadPoolExecutor(_THREADS) as pool:
        while some := list(itertools.islice(shards, 8 * _THREADS)):
            yield from pool.map(look, some)


def _look(files: ShardFiles, settings: str) -> _Finding:
    fault = None
    try:
        record, is_edited = _finished(files, settings)
        if record:
            return _Finding(files, record, is_edited)
    except BadData as error:
        fault = str(error)
    return _Finding(files, None, False, fault, files.failure(), files.has("journal"))


def _finished(files: ShardFiles, settings: str) -> tuple[ShardRecord | None, bool]:
    """The record if the shard is done, and whether its output was edited."""
    # In this order, since a running job writes the record, then the output, then ends the journal.
    has_output, record = files.has_output, files.record()
    if record is None:
        if has_output and files.has_output:
            raise BadData(f"{files.output} was not made by this job")
        return None, False
    if record.settings != settings or (not has_output and files.has("journal")):
        return None, False
    is_edited, path = files.is_edited(record), local_path(record.shard)
    if path and record.contradicts(path, DEFAULT_LIMITS, to_the_end=True):
        raise BadData(f"{record.shard} has changed since {files.output} was made")
    return record, is_edited
