"""`ss.annotate`: a function's columns as one file for each shard."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from ..api.pipeline import Pipeline
from ..core.choices import Engine, RowFormat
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
    format: RowFormat = "json",
    settings: Mapping[str, Any] | None = None,
    concurrency: int = 1,
    seed: int = 0,
    overwrite: bool = False,
    redo: Callable[[dict[str, Any]], Any] | None = None,
    retry_skipped: bool = False,
    limit: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    engine: Engine = "local",
    actors: int | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Summary:
    """Runs your function over a pipeline, and writes its columns into a side file for each shard.

    Kill it and run it again, on any number of ranks: each sample ends up in the output once. Bad
    samples are skipped and recorded. `pipeline.join(out)` reads the result.

    Args:
        pipeline: Makes batches that keep `__key__`. It may filter, but cannot shuffle, repeat, mix,
            pack, or have `take`, `flat_map` or `compose`.
        fn: Takes a batch, and returns a dict of columns with a value for each sample. An exception
            as a value skips that sample, and one that is raised stops the job. If it has `load()`,
            that runs once in each process that has work.
        out: A folder, or a URL such as `s3://bucket/folder`. It may be None under `limit`.
        format: "json" writes `{key: {column: value}}`. "parquet" keeps dtypes, and takes bytes.
        settings: JSON that is recorded, and must match on a rerun. The job cannot see into your
            code, so pass a version here. By default, the function's name and the seed.
        concurrency: Calls that run at once in threads, across shards.
        seed: For the pipeline's draws. With one call at a time, it also seeds the global
            generators for each batch.
        overwrite: Makes again what other settings or shards gave, or was edited, and keeps the
            rest.
        redo: Takes a finished row. Those that it accepts are done again, and are in
            `batch["__before__"]`.
        retry_skipped: Does the skipped samples again, and nothing else.
        limit: Tries so many samples, returns them in `summary.tried`, and writes nothing.
        rank: This process takes every `world_size`-th shard from this one on. By default both come
            from torchrun or Slurm.
        world_size: It may change between runs.
        engine: "ray" spreads the shards over the actors of a Ray cluster (the `ray` extra).
        actors: How many: by default one for each GPU, else one.
        workers: Threads that prepare batches, by default up to 4.
        progress: Shows a bar.

    Raises:
        JobError: Some shards were broken. It is raised once all others are done.
        ConfigError: The folder holds other work, and `overwrite` is not set.

    Examples:
        >>> def brightness(batch):
        ...     return {"brightness": batch["image"].float().mean((1, 2, 3))}
        >>> pictures = ss.shards("data/").decode_image(64).batch(32)
        >>> ss.annotate(pictures, brightness, "brightness/").rows
        8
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
