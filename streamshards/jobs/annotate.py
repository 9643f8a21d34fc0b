"""`ss.annotate`: checks the job's arguments and runs this rank's part."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..api.pipeline import Pipeline
from ..core.errors import ConfigError, check_callable, check_choice, check_int, import_extra
from ..distributed.torchrun import ending_together
from ..io.output.locations import location_of
from ..sidecars.rows import FORMATS
from .activity import Activity
from .folder import OUTPUT_FORMAT, Folder
from .job_input import JobInput, description_of
from .rank_run import RankRun
from .ray_engine import RayEngine
from .roster import Roster
from .share import find_share
from .summary import JobError, Summary
from .trial import try_out
from .worker import Worker

_MOST_CALLS = 4096


def annotate(
    pipeline: Pipeline,
    fn: Callable[[Any], Mapping[str, Any]],
    out: str | os.PathLike[str] | None,
    *,
    format: str = "json",
    settings: Mapping[str, Any] | None = None,
    concurrency: int = 1,
    seed: int = 0,
    overwrite: bool = False,
    redo: Callable[[dict[str, Any]], Any] | None = None,
    limit: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    engine: str = "local",
    actors: int | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Summary:
    """Writes what `fn(batch)` gives into one file a shard, and passes over finished work.

        ss.annotate(ss.shards("data/").decode_image(64).batch(32), brightness, "brightness/")

    `fn` returns a dict of columns, with a value for each sample. An exception as a value skips
    that sample, and one that is raised stops the job. Up to `concurrency` calls run at once,
    across shards, and each is journalled as it returns. `fn.load()`, if there is one, runs once in
    each process. `settings` must match on a rerun. Broken shards raise JobError at the end.
    """
    check_callable("fn", fn)
    if isinstance(fn, type):
        raise ConfigError(f"fn must be an instance of {fn.__name__}, not the class")
    check_choice("format", format, *FORMATS)
    check_choice("engine", engine, "local", "ray")
    if actors is not None and (check_int("actors", actors) and engine != "ray"):
        raise ConfigError("actors belong to the ray engine")
    if check_int("concurrency", concurrency) > _MOST_CALLS:
        raise ConfigError(f"concurrency may be at most {_MOST_CALLS}; for more, start more ranks")
    check_int("seed", seed, -(1 << 63))
    if redo is not None:
        check_callable("redo", redo)
    if limit is not None:
        job_input, limit = JobInput(pipeline, workers, seed, list), check_int("limit", limit)
        with _closing(fn):
            if load := getattr(fn, "load", None):
                load()
            return _checked(try_out(fn, job_input, limit, seed, concurrency))
    if out is None:
        raise ConfigError("name an output folder, or try a few samples with a limit")
    if format == "parquet":
        import_extra("pyarrow", "parquet")
    location = location_of(out)
    job_input = JobInput(pipeline, workers, seed, Roster(location, format).names)
    if settings is None:
        settings = {"model": name_of(fn), **description_of(pipeline), "seed": seed}
    folder = Folder(location, recorded(settings, format))
    # Ray spreads the work itself, so the variables of whatever started its driver do not count.
    if engine == "ray" and rank is None and world_size is None:
        rank, world_size = 0, 1
    with ending_together() if rank is None else contextlib.nullcontext(), _closing(fn):
        folder.check_settings(overwrite)
        with folder.writing():
            everything = folder.roster.settle_names(job_input.tasks)
        share = find_share(everything, rank, world_size)
        activity = Activity(location, share.rank, share.world_size)
        worker = Worker(fn, job_input, folder, activity, seed, concurrency, redo)
        ray = None
        if engine == "ray":
            ray = functools.partial(RayEngine, worker, actors, getattr(fn, "uses_gpu", True))
        try:
            summary = RankRun(worker, everything, share, overwrite).run(ray, progress)
        except ConfigError:
            if worker.has_begun:  # so the claim is this job's own, and not a running twin's
                folder.note_refusal()
            raise
    return _checked(summary)


def recorded(settings: Mapping[str, Any], format: str) -> dict[str, Any]:
    """The settings as a folder has them."""
    try:
        content = json.loads(json.dumps({**settings}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"settings must be a dict of JSON values: {error}") from None
    return dict(content) | ({} if format == "json" else {OUTPUT_FORMAT: format})


def name_of(thing: Any) -> str:
    return str(getattr(thing, "__qualname__", type(thing).__qualname__))


@contextlib.contextmanager
def _closing(fn: Any) -> Iterator[None]:
    try:
        yield
    finally:
        if close := getattr(fn, "close", None):
            close()


def _checked(summary: Summary) -> Summary:
    if summary.failed:
        raise JobError(summary)
    return summary
