"""Sums up a folder, for `streamshards status`."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ...core.errors import BadData
from ...core.limits import DEFAULT_LIMITS
from ...core.urls import local_path
from ...transforms.tables.shard_record import ShardRecord
from .shard_files import ShardFiles


def tally(shards: Iterable[ShardFiles], settings: str) -> dict[str, Any]:
    """The unsound shards are among the remaining, and the edited ones among the done."""
    done = captions = remaining = begun = 0
    failed, unsound, edited = {}, {}, []
    skips: Counter[str] = Counter()
    for files in shards:
        try:
            record, is_edited = _finished(files, settings)
        except BadData as error:
            record, unsound[files.name] = None, str(error)
        if record:
            done += 1
            captions += record.captions
            skips.update(map(kind_of_skip, record.skipped))
            edited += [str(files.output)] if is_edited else []
        elif failure := files.failure():
            failed[files.name] = failure
            unsound.pop(files.name, None)
        else:
            remaining += 1
            begun += files.has("journal")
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
    }


def kind_of_skip(skip: dict[str, str]) -> str:
    """The reason without what is particular to the sample."""
    reason = re.sub(r"""b?(?<!\w)'.*'|b'.*'|b?".*"|\(.*\)""", "...", skip["reason"])
    return f"{skip['stage']}: {re.sub(r'[0-9][0-9,]*', 'N', reason)}"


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
