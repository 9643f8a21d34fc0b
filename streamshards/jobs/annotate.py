"""`ss.annotate`: a function's columns as one file for each shard."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from ..api.pipeline import Pipeline
from ..core.errors import ConfigError, check_callable, check_choice, import_extra
from ..sidecars.rows import FORMATS
from .engine.calls import Caller, JobFunction, UserFunction
from .engine.options import RunOptions
from .engine.plan import Job
from .engine.row_sink import Redo, RowSink
from .engine.run import run_job
from .engine.summary import Summary
from .engine.trial import try_job
from .folder.description import as_stored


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
    retry_skipped: bool = False,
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
    each process. `settings` must match on a rerun, and `retry_skipped` does the skipped samples
    again. Broken shards raise JobError at the end.
    """
    options = RunOptions.among(locals())
    check_callable("fn", fn)
    if isinstance(fn, type):
        raise ConfigError(f"fn must be an instance of {fn.__name__}, not the class")
    if not isinstance(pipeline, Pipeline):
        raise ConfigError(f"a job takes a pipeline, not {type(pipeline).__name__}")
    if not pipeline._recipe.is_batched:
        raise ConfigError("a job's function takes batches, so end the pipeline with .batch(n)")
    has_own = settings is not None
    settings = {"model": name_of(fn), "seed": seed} if settings is None else settings
    function = UserFunction(fn)
    return write_rows(pipeline, pipeline, function, out, settings, options, format, redo, has_own)


def write_rows(
    pipeline: Pipeline,
    batches: Pipeline,
    function: JobFunction,
    out: str | os.PathLike[str] | None,
    settings: Mapping[str, Any],
    options: RunOptions,
    format: str = "json",
    redo: Redo | None = None,
    tables_only: bool = False,
) -> Summary:
    """Runs a `Job` whose sink is a file of rows for each shard, or under a limit only memory."""
    check_choice("format", format, *FORMATS)
    if redo is not None:
        check_callable("redo", redo)
    call = Caller(function, options, takes_bytes=format == "parquet")
    if options.limit is not None:
        return try_job(batches, call, options)
    if out is None:
        raise ConfigError("name an output folder, or try a few samples with a limit")
    if format == "parquet":
        import_extra("pyarrow", "parquet")
    job = Job(
        pipeline, batches, RowSink(call, format, redo), with_format(settings, format), tables_only
    )
    return run_job(job, out, options)


def with_format(settings: Mapping[str, Any], format: str) -> dict[str, Any]:
    """The settings as a folder has them."""
    return as_stored(settings) | ({} if format == "json" else {"output_format": format})


def name_of(thing: Any) -> str:
    return str(getattr(thing, "__qualname__", type(thing).__qualname__))
