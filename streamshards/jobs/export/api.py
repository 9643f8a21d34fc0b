"""`ss.export`: checks its arguments, and runs the job with an `ExportSink`."""

import os
from collections.abc import Sequence
from typing import Any, Literal

from ...api.pipeline import Pipeline
from ...core.choices import Engine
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
    format: Literal["tar", "parquet", "csv", "files", "imagefolder"] = "tar",
    text: str | None = None,
    fields: str | Sequence[str] = (),
    shuffle: bool = False,
    shard_samples: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    retry_skipped: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    engine: Engine = "local",
    actors: int | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> Summary:
    """Writes a pipeline's samples as new tars, as one table of their text, or as loose files.

    It is a job like `ss.annotate`: it can be killed and run again, and each file appears whole.
    With `shuffle` or `shard_samples` it has two phases, and takes twice the room until it is done.
    Ranks that do not run together must then each be run twice, as `summary.remaining` says.

    Args:
        pipeline: Gives samples, with no `shuffle`, `repeat`, `take`, `flat_map` or `batch`.
            `ss.write` takes any other.
        out: A folder or a URL, which holds nothing else.
        format: "tar" writes tars and `sizes.json`. Members keep their bytes, other fields go into
            the JSON, decoded pictures become PNG and tensors `.npy`. "parquet" and "csv" write one
            table without pictures, arrays and other bytes. "files" writes `SHARD/KEY.jpg` and
            `.txt`, and "imagefolder" those pictures with a `metadata.jsonl`.
        text: The field that becomes the caption, by default `text`. With neither, tars keep their
            `.txt`, and loose files get the field `caption`, else the alt-text.
        fields: The only columns of a table, or further ones of `metadata.jsonl`.
        shuffle: Puts all samples in an order that `seed` decides.
        shard_samples: How many samples each tar but the last has. With `shuffle` alone there are
            about as many tars as shards. Without either, each shard gives one tar.
        seed: For the shuffle, and the pipeline's draws.
        overwrite: Reads all shards anew. Pass it when you change one of your functions.
        retry_skipped: Reads those anew that had bad samples.
        rank: As for `ss.annotate`.
        world_size: As for `ss.annotate`.
        engine: As for `ss.annotate`.
        actors: As for `ss.annotate`.
        workers: As for `ss.annotate`.
        progress: Shows a bar.

    Raises:
        JobError: Some shards were broken.
        ConfigError: The folder holds other work, and `overwrite` is not set.

    Examples:
        >>> summary = ss.export(ss.shards("data/"), "new/", shuffle=True, shard_samples=5)
        >>> [len(list(ss.shards(url))) for url in ss.list_shards("new/")]
        [5, 3]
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
