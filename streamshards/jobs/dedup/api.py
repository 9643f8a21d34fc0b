"""`ss.dedup`: checks its arguments, and runs the job with a `DedupSink`."""

import json
import logging
import os
from typing import Any

from ...api.pipeline import Pipeline
from ...api.starters import Spec
from ...core.choices import Engine
from ...core.errors import ConfigError, check_int, import_extra
from ...core.masking import printable
from ...core.members import IMAGE_FIELDS, kind_of
from ...core.url_identity import url_identity
from ...core.urls import is_shard_name, local_path
from ...io.content_digests import digest
from ...io.listing import walk
from ...io.output.locations import location_of
from ...sidecars.names import DUPLICATES, RECORDS
from ..database import MEGABYTES
from ..engine.options import RunOptions
from ..engine.plan import Job
from ..engine.run import run_job
from ..engine.summary import Summary
from ..inputs import pipeline_of, urls_of
from .hashing import VERSION, HashPicture
from .sink import DedupSink, HashSink

log = logging.getLogger("streamshards")
DISTANCE, _FARTHEST = 4, 24


def dedup(
    data: Spec | Pipeline,
    out: str | os.PathLike[str],
    *,
    against: Spec | Pipeline | None = None,
    distance: int = DISTANCE,
    memory: int = MEGABYTES,
    overwrite: bool = False,
    retry_skipped: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    engine: Engine = "local",
    actors: int | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Summary:
    """Writes side files that give each sample `duplicate_of` and `matches` (the `dedup` extra).

    Each is None, or `[shard, key]` as `subset` takes it. `duplicate_of` names a kept picture that
    is within `distance` and has at least as many pixels. It finds copies that were resized or
    saved anew, and not crops or mirror images. Nearly blank pictures must have the same pixels.
    The hashes stay in `out`, so new shards cost only their own, and another distance costs none.

    Args:
        data: Shards, Parquet files, a manifest, a folder of images, or a pipeline.
        out: A folder or a URL, which holds nothing else.
        against: Pictures such as a test set. `matches` names the nearest of them.
        distance: In how many of their 64 bits two hashes may differ, up to 24.
        memory: Megabytes for the grouping, which keeps the rest in TMPDIR.
        overwrite: Hashes changed shards anew, and forgets those that are no longer given.
        retry_skipped: Hashes the shards anew that had bad samples.
        rank: As for `ss.annotate`.
        world_size: As for `ss.annotate`.
        engine: As for `ss.annotate`.
        actors: As for `ss.annotate`.
        workers: As for `ss.annotate`.
        progress: Shows a bar.

    Returns:
        This rank's summary. If the job is whole, `counts` has its "duplicates" and "matches".

    Raises:
        JobError: Some shards were broken.
        ConfigError: A shard has changed or is no longer given, and `overwrite` is not set.

    Examples:
        >>> ss.dedup("data/", "dups/", against="data/00000.tar").counts["matches"]
        2
        >>> unseen = ss.shards("data/").join("dups/").filter(lambda x: x["matches"] is None)
        >>> len(list(unseen))
        6
    """
    options = RunOptions.among(locals())
    if check_int("distance", distance, 0) > _FARTHEST:
        raise ConfigError(f"distance may be at most {_FARTHEST}: unrelated pictures have about 32")
    for library in ("duckdb", "pyarrow"):
        import_extra(library, "dedup")
    job = _hashing(pipeline_of(data, {}), DedupSink(distance, check_int("memory", memory, 100)))
    if against is not None:
        others = pipeline_of(against, {})
        _warn_of_unread_pictures(against, others)
        job = job._replace(reference=(_hashing(others, HashSink()), _folder_for(others)))
    summary = run_job(job, out, options)
    if report := None if summary.remaining else stored_report(out):
        summary.counts.update({name: report[name] for name in ("duplicates", "matches")})
    return summary


def stored_report(out: str | os.PathLike[str]) -> dict[str, Any] | None:
    """The totals of a job that is whole, and some of its groups."""
    path = location_of(out) / DUPLICATES
    return dict(json.loads(path.read())) if path.is_file() else None


def _warn_of_unread_pictures(against: Any, found: Pipeline) -> None:
    """A folder that holds a tar means only its tars, and a test set may come with its tools."""
    entries = against if isinstance(against, list | tuple) else [against]
    folders = (x for x in entries if isinstance(x, str | os.PathLike) and os.path.isdir(x))
    for folder in folders if any(map(is_shard_name, urls_of(found))) else ():
        if any(kind_of(name).lower() in IMAGE_FIELDS for name in walk(os.fspath(folder))):
            log.warning("%s holds tars, so its loose pictures are not read", printable(str(folder)))


def _hashing(pipeline: Pipeline, sink: HashSink) -> Job:
    hashes = pipeline._then(HashPicture(pipeline._recipe.limits)).batch(256, collate=list)
    return Job(pipeline, hashes, sink, {"hash": VERSION})


def _folder_for(reference: Pipeline) -> str:
    """By where it lies, so that test sets whose shards have the same names keep their hashes."""
    url = next(iter(urls_of(reference)), "")
    place = url_identity(url) if (path := local_path(url)) is None else os.path.abspath(path)
    place = place if os.path.isdir(place) else place.rpartition("/")[0]
    return f"{RECORDS}/against/{digest(os.fsencode(place))}"
