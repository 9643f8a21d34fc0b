"""`ss.export`: checks its arguments, and runs the job with an `ExportSink`."""

import os
from collections.abc import Sequence
from typing import Any

from ...api.pipeline import Pipeline
from ...core.errors import ConfigError, check_choice, check_int, check_names, import_extra
from ..engine.options import RunOptions
from ..engine.plan import Job
from ..engine.run import run_job
from ..engine.summary import Summary
from .contents import Contents
from .resharding import ReshardingSink
from .sink import FORMATS, ExportSink


def export(
    pipeline: Pipeline,
    out: str | os.PathLike[str],
    *,
    format: str = "tar",
    text: str | None = None,
    fields: str | Sequence[str] = (),
    shuffle: bool = False,
    shard_samples: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    retry_skipped: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    engine: str = "local",
    actors: int | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> Summary:
    """Writes a pipeline's samples as new tars, as one table of their text, or as loose files.

    Run it again after a kill, or on many ranks: each file is written once, and appears whole.
    With `shuffle` or `shard_samples` it has two phases, and takes twice the room until it is
    done. Ranks that do not run together must then each be run twice: see `Summary.remaining`.

    Args:
        pipeline: Gives samples, with no `shuffle` or `batch`.
        out: A folder or a URL.
        format: "tar", "parquet", "csv", "files" or "imagefolder".
        text: The field that becomes the caption.
        fields: The columns of a table.
        shuffle: Puts all samples in an order that `seed` decides.
        shard_samples: How many samples each tar but the last has. With `shuffle` alone there are
            about as many tars as shards. Without either, each shard gives one tar.
        overwrite: Reads all shards anew.
        retry_skipped: Reads those anew that had bad samples.
        seed, rank, world_size, engine, actors, workers, progress: As for `annotate`.

    Raises:
        JobError: Some shards were broken.

    Example:
        ss.export(ss.shards("data/"), "new/", shuffle=True, shard_samples=10_000)
    """
    options = RunOptions.among(locals())
    check_choice("format", format, *FORMATS)
    fields = check_names("fields", fields)
    if fields and format in ("tar", "files"):
        raise ConfigError(f"fields are the columns of a table, and format={format!r} has none")
    if not isinstance(pipeline, Pipeline) or pipeline._recipe.is_batched:
        raise ConfigError("export takes a pipeline of samples, without batch()")
    if format == "parquet":
        import_extra("pyarrow", "parquet")
    contents = Contents(text, fields, pipeline._recipe.limits)
    sink = ExportSink(format, contents)
    settings: dict[str, Any] = {"export": format, "text": text, "fields": fields, "seed": seed}
    if shuffle or shard_samples is not None:
        if format != "tar":
            raise ConfigError(f"shuffle and shard_samples are for tars, not for format={format!r}")
        size = None if shard_samples is None else check_int("shard_samples", shard_samples)
        sink = ReshardingSink(contents, seed if shuffle else None, size)
        settings |= {"shuffle": bool(shuffle), "shard_samples": size}
    return run_job(Job(pipeline, pipeline.batch(32, collate=list), sink, settings), out, options)
