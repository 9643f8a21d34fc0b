"""Whether a shard is done. A run and `status` both ask here."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple, TypeVar

from ...core.errors import BadData
from ...io.content_digests import digest
from ...sidecars.fingerprint import Comparison, Fingerprint
from ...sidecars.record import ShardRecord
from .shard_files import ShardFiles

T = TypeVar("T")
R = TypeVar("R")
_THREADS = 16


class ShardState(NamedTuple):
    """Of a shard's output.

    It is `outdated` if other settings gave it, `foreign` if the job has no record of it, and
    `changed` if the shard is no longer the one that it was made from.
    """

    kind: Literal["new", "outdated", "damaged", "foreign", "changed", "done"]
    fault: str | None = None
    record: ShardRecord | None = None
    edited: tuple[str, ...] = ()
    is_checked: bool = True  # False if the shard is gone, or states no version
    renewed: ShardRecord | None = None  # with what this check has learnt, for the next one


def shard_state(
    files: ShardFiles, job: str, compare: Callable[[ShardRecord], Comparison]
) -> ShardState:
    """`job` is its digest, and `compare` holds a record against its shard. Changes nothing."""
    # In this order, since a running job writes the record, then the output, then ends the journal.
    has_output = files.has_output
    try:
        record = files.record()
    except BadData as error:
        return ShardState("foreign" if has_output else "damaged", str(error))
    if record is None:
        is_foreign = has_output and files.has_output
        fault = f"{files.output} was not made by this job"
        return ShardState("foreign", fault) if is_foreign else ShardState("new")
    if record.settings != job:
        return ShardState("outdated")
    if not has_output and files.has("journal"):
        return ShardState("new")
    try:
        stamp = files.stamp(record)
        edited = () if stamp and stamp == record.stamp else tuple(files.edited(record))
    except (BadData, OSError) as error:
        return ShardState("damaged", str(error))
    result, fingerprint = compare(record)
    if result == "differs":
        fault = f"{record.shard} has changed since {files.output} was made"
        return ShardState("changed", fault, record, edited)
    renewed = dataclasses.replace(
        record, fingerprint=fingerprint or record.fingerprint, stamp=None if edited else stamp
    )
    is_checked = result == "same"
    return ShardState(
        "done", None, record, edited, is_checked, renewed if renewed != record else None
    )


def merged_state(files: ShardFiles, job: str, parts: Fingerprint) -> ShardState:
    """`parts` has a `parts_digest` as its source. What either side lacks is not compared."""

    def compare(record: ShardRecord) -> Comparison:
        then = record.fingerprint
        is_same = then.source in (None, parts.source) and parts.joined in (None, then.joined)
        return Comparison("same" if is_same else "differs")

    return shard_state(files, job, compare)


def parts_digest(outputs: Mapping[str, str | None]) -> str:
    """Of the finished shards' names and the digests of their outputs."""
    return digest(ascii(sorted(outputs.items())).encode())


def in_threads(look: Callable[[T], R], things: Iterable[T]) -> Iterator[R]:
    """Several shards at a time, since each takes a few requests to a store."""
    things, pool = iter(things), ThreadPoolExecutor(_THREADS)
    try:
        while some := list(itertools.islice(things, 8 * _THREADS)):
            yield from pool.map(look, some)
    finally:
        pool.shutdown(cancel_futures=True)
