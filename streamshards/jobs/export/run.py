"""`ss.export`: this rank's shards, and the merged file once all ranks' shards are done."""

import contextlib
import os
import time
from collections.abc import Iterable, Sequence
from typing import Any

from ...api.pipeline import Pipeline
from ...core.digests import digest_of
from ...core.errors import (
    BadData,
    ConfigError,
    Skip,
    StreamShardsError,
    check_choice,
    check_names,
    import_extra,
)
from ...core.masking import mask
from ...distributed.torchrun import ending_together
from ...io.content_digests import file_stamp
from ...io.listing import natural_order
from ...io.output.atomic import json_bytes
from ...io.output.locations import LocalLocation, location_of
from ...operators.subset import Subset
from ...runtime.epoch_run import Shard
from ...sidecars.record import ShardRecord, name_fault
from ...sources.tar.counts import SIZES_FILE
from ..folder import Folder, stored_settings
from ..job_input import JobInput, description_of
from ..progress import Bar
from ..share import find_share
from ..summary import JobError, Summary
from ..task import Task
from . import merging
from .contents import Contents
from .shard_writers import FORMATS, ShardWriter

_MERGED = {
    "parquet": ("table.parquet", merging.write_parquet),
    "csv": ("table.csv", merging.write_csv),
    "imagefolder": ("metadata.jsonl", merging.write_lines),
}


def export(
    pipeline: Pipeline,
    out: str | os.PathLike[str],
    *,
    format: str = "tar",
    text: str | None = None,
    fields: str | Sequence[str] = (),
    seed: int = 0,
    overwrite: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> Summary:
    """Writes a pipeline's samples as new tars, as one table of their text, or as loose files.

        ss.export(ss.shards("data/").join("captions/", missing="drop"), "new/", text="caption")

    `text` is the field that becomes the caption, and `fields` are the columns of a table. Run it
    again after a kill, or on many ranks: each shard is written once, and appears whole.
    """
    check_choice("format", format, *FORMATS)
    fields = check_names("fields", fields)
    if fields and format in ("tar", "files"):
        raise ConfigError(f"fields are the columns of a table, and format={format!r} has none")
    if not isinstance(pipeline, Pipeline) or pipeline._recipe.is_batched:
        raise ConfigError("export takes a pipeline of samples, without batch()")
    if format == "parquet":
        import_extra("pyarrow", "parquet")
    location, settings = location_of(out), description_of(pipeline)
    job = {"export": format, "text": text, "fields": list(fields), "seed": seed}
    folder = Folder(location, job | settings | {"ids": _ids_digest(pipeline)})
    job_input = JobInput(pipeline.batch(32, collate=list), workers, seed, folder.names)
    contents = Contents(text, job_input.limits)
    writer = ShardWriter(location, format, contents, fields, settings["split"] == "last-dot")
    with ending_together() if rank is None else contextlib.nullcontext(), folder.writing():
        summary = _Export(job_input, folder, writer).run(rank, world_size, overwrite, progress)
    if summary.failed:
        raise JobError(summary)
    return summary


def _ids_digest(pipeline: Pipeline) -> str:
    def version(ids: Any) -> Any:
        if isinstance(ids, str):
            return (stamp := file_stamp(ids)) and stamp[:2]
        return ids.tobytes() if hasattr(ids, "tobytes") else sorted(map(str, ids))

    return digest_of(version(x.ids) for x in pipeline._recipe.stages if isinstance(x, Subset))


class _Export:
    """It has no journal, since writing a shard again costs no more than reading it."""

    def __init__(self, job_input: JobInput, folder: Folder, writer: ShardWriter) -> None:
        self._input, self._folder, self._writer = job_input, folder, writer

    def run(
        self, rank: int | None, world_size: int | None, overwrite: bool, progress: bool
    ) -> Summary:
        self._check_folder(overwrite)
        self._folder.claim(None, overwrite)
        everything = self._input.tasks
        share = find_share(everything, rank, world_size)
        if overwrite:
            self._remove_others()
        summary, to_do = Summary(share.rank, share.world_size), []
        for task in share.tasks:
            if fault := name_fault(task.name, ".jsonl"):
                summary.failed[mask(task.url)] = fault
            elif self._is_done(task) and not overwrite:
                summary.already_done += 1
            else:
                to_do.append(task)
        if to_do:
            self._write_all(to_do, summary, progress)
        self._merge(is_stale=bool(to_do) or overwrite)
        return summary

    def _check_folder(self, overwrite: bool) -> None:
        out = self._folder.path
        has_files = out.is_dir() and any(not name.startswith(".") for name in out.below())
        if has_files and "export" not in (stored_settings(out) or {}):
            raise ConfigError(f"{out} holds files that are not an export's; name another folder")
        self._folder.check_settings(overwrite)
        if isinstance(out, LocalLocation):
            for path in filter(None, (task.path for task in self._input.tasks)):
                if os.path.realpath(path).startswith(os.path.realpath(out.path) + os.sep):
                    raise ConfigError(f"{out} holds the input {path}; name another folder")

    def _remove_others(self) -> None:
        """The shards that other settings gave, and that this export does not write again."""
        for name in set(self._folder.names()) - {task.name for task in self._input.tasks}:
            if not self._record(name):
                self._clear(name)
                self._folder.files(name).path("done").remove()

    def _marks(self, task: Task) -> dict[str, Any]:
        version, joined = self._input.version(task), self._input.joined(task)
        marks = {"source": task.source(), "version": version, "joined": joined}
        return marks | {"settings": self._folder.digest, "reading": self._input.settings()}

    def _record(self, name: str) -> ShardRecord | None:
        with contextlib.suppress(BadData):
            record = self._folder.files(name).record()
            is_ours = record and record.settings == self._folder.digest
            return record if is_ours and self._writer.output(name).is_file() else None
        return None

    def _is_done(self, task: Task) -> bool:
        record = None if task.reads_once else self._record(task.name)
        if record and record.captions and self._writer.format in ("files", "imagefolder"):
            loose = self._folder.path / self._writer.folder(task.name)
            record = record if sum(1 for _ in loose.below()) >= record.captions else None
        return record is not None and self._marks(task).items() <= vars(record).items()

    def _write_all(self, tasks: list[Task], summary: Summary, progress: bool) -> None:
        for name, _ in (*_MERGED.values(), (SIZES_FILE, None)):
            (self._folder.path / name).remove()  # it would no longer tell the truth
        with (
            self._input.loader(tasks, lambda _: lambda _: True) as loader,
            contextlib.closing(Bar(len(tasks), progress)) as bar,
        ):
            for (shard, batches), task in zip(loader.by_shard(), tasks):
                try:
                    record = self._write(task, shard, batches)
                except BadData as error:
                    summary.failed[mask(task.url)] = str(error)
                    continue
                summary.done += 1
                summary.rows += record.captions
                summary.skipped += len(record.skipped)
                summary.counts.update(skip["reason"] for skip in record.skipped[:3])
                summary.seconds = time.perf_counter() - bar.start
                bar.on_shard(record.captions, 0)

    def _write(self, task: Task, shard: Shard, batches: Iterable[list[Any]]) -> ShardRecord:
        marks, output, count = self._marks(task), self._writer.output(task.name), 0
        self._clear(task.name)
        with output.writer() as file:
            with self._writer.writing(task.name, file) as write:
                for sample in (sample for batch in batches for sample in batch):
                    if not isinstance(sample, dict) or not {"__key__", "__url__"} <= sample.keys():
                        raise ConfigError("export takes dicts that keep __key__ and __url__")
                    try:
                        write(sample)
                        count += 1
                    except (BadData, TypeError, ValueError) as error:
                        shard.skipped.append(Skip("", sample["__key__"], "export", str(error)))
            if not shard.complete:
                raise BadData(next(skip.reason for skip in shard.skipped if skip.key is None))
            if shard.skipped and not count:
                raise BadData(
                    f"all its samples were skipped, such as for: {shard.skipped[0].reason}"
                )
            skipped = [
                {"key": str(x.key), "stage": x.stage, "reason": x.reason} for x in shard.skipped
            ]
            record = ShardRecord(shard=mask(task.url), captions=count, skipped=skipped, **marks)
            self._folder.files(task.name).write_record(record)
        return record

    def _clear(self, name: str) -> None:
        """Takes away what an earlier run wrote of the shard, in whichever format."""
        for format in ("tar", "files", "imagefolder"):
            writer = self._writer._replace(format=format)
            writer.output(name).remove()
            writer.output(name).remove_temporaries()
            loose = self._folder.path / writer.folder(name)
            for file in list(loose.below()) if loose.is_dir() else ():
                if "/" not in file and not file.endswith(".tar"):  # those may be other shards'
                    (loose / file).remove()

    def _merge(self, is_stale: bool) -> None:
        """Each rank looks after its last shard, so the one that ends last finds all done."""
        out, format = self._folder.path, self._writer.format
        target, write = _MERGED.get(format, (SIZES_FILE, None))
        if (out / target).is_file() and not is_stale:
            return
        own, counts = {task.name for task in self._input.tasks}, {}
        for name in sorted(own.union(self._folder.names()), key=natural_order):
            if record := self._record(name):
                counts[name] = record.captions
            elif name in own:
                return
        if not any(counts.values()):
            raise StreamShardsError("the pipeline gives no sample, so the export is empty")
        if format == "files":
            return
        with (out / target).writer() as file:
            if write:
                write([self._writer.output(name) for name in counts], file)
            else:
                file.write(json_bytes({f"{name}.tar": count for name, count in counts.items()}))
