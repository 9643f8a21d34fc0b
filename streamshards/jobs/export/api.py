"""`ss.export`: checks its arguments, and runs the job with an `ExportSink`."""

import os
from collections.abc import Sequence

from ...api.pipeline import Pipeline
from ...core.errors import ConfigError, check_choice, check_names, import_extra
from ..engine.options import RunOptions
from ..engine.plan import Job
from ..engine.run import run_job
from ..engine.summary import Summary
from .contents import Contents
from .sink import FORMATS, ExportSink


def export(
    pipeline: Pipeline,
    out: str | os.PathLike[str],
    *,
    format: str = "tar",
    text: str | None = None,
    fields: str | Sequence[str] = (),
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

        ss.export(ss.shards("data/").join("captions/", missing="drop"), "new/", text="caption")

    `text` is the field that becomes the caption, and `fields` are the columns of a table. Run it
    again after a kill, or on many ranks: each shard is written once, and appears whole.
    `overwrite` writes all shards anew, and `retry_skipped` those that had bad samples.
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
    sink = ExportSink(format, Contents(text, fields, pipeline._recipe.limits))
    settings = {"export": format, "text": text, "fields": fields, "seed": seed}
    return run_job(Job(pipeline, pipeline.batch(32, collate=list), sink, settings), out, options)
