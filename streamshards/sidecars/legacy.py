"""The job folders of 0.1.0 and 0.2.0, in today's terms."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from ..contracts.recipe import Recipe
from ..core.digests import digest_of
from ..core.errors import BadData
from ..core.limits import DEFAULT_LIMITS
from ..core.masking import without_credentials
from ..io.content_digests import digest, file_stamp
from ..io.output.locations import Location
from ..sources.job_shards import JobShard
from .fingerprint import Comparison, Fingerprint, ShardReader, source_digest
from .names import ROWS
from .record import ShardRecord
from .rows import load_rows

PIPELINE_KEYS = ("split", "key", "files", "stages", "ids")  # which stood among the settings
_MERGED = {"tar": "sizes.json", "parquet": "table.parquet", "csv": "table.csv"}
_MERGED |= {"imagefolder": "metadata.jsonl"}


def upgraded_job(settings: dict[str, Any]) -> dict[str, Any]:
    """The fields of a description. The first run fills in the pipeline."""
    layout = ["rows", "", settings.get("output_format", "json"), None]
    if "ids" in settings and (format := settings.get("export")):
        layout = ["export", *(["", "tar"] if format == "tar" else [ROWS, "jsonl"])]
        layout.append(_MERGED.get(format))
    known_by = digest(json.dumps(settings, sort_keys=True).encode())
    return {"settings": settings, "layout": layout, "digest": known_by, "is_older": True}


def pipeline_settings(recipe: Recipe, source: Mapping[str, Any], is_export: bool) -> dict[str, Any]:
    """What those releases would have recorded of a pipeline, given its source's arguments."""

    def version(ids: Any) -> Any:
        if isinstance(ids, str):
            return (stamp := file_stamp(ids)) and stamp[:2]
        return ids.tobytes() if hasattr(ids, "tobytes") else sorted(map(str, ids))

    found = {"split": source.get("split", "first-dot")}
    if source.get("kind") == "manifest":
        found |= {"key": source["key"], "files": source["files"]}
    if shown := [repr(x) for x in recipe.stages if x.name not in ("batch", "to", "join")]:
        found["stages"] = ".".join(shown)
    subsets = (vars(stage)["ids"] for stage in recipe.stages if stage.name == "subset")
    return found | ({"ids": digest_of(map(version, subsets))} if is_export else {})


def upgraded_record(record: ShardRecord, folder: Location, name: str) -> ShardRecord:
    """Records of 0.1.0, and those of exports, say nothing of their outputs."""
    if record.output is not None or record.format or record.path:
        return record
    if record.fingerprint.reading is None:
        with contextlib.suppress(OSError, BadData):
            data = (folder / f"{name}.json").read()
            if len(load_rows(data, "json", DEFAULT_LIMITS)) == record.captions:
                return dataclasses.replace(record, output=digest(data))
        return dataclasses.replace(record, output="other than it is now")
    if not (folder / (path := f"{ROWS}{name}.jsonl")).is_file():
        return dataclasses.replace(record, format="tar")
    return dataclasses.replace(record, path=path, loose=_loose_files(folder, path) or None)


def _loose_files(folder: Location, path: str) -> dict[str, str | None]:
    files: dict[str, str | None] = {}
    with contextlib.suppress(ValueError, KeyError, TypeError):
        for row in map(json.loads, (folder / path).read().splitlines()):
            if "__key__" in row:  # as those of tables have
                break
            files[row["file_name"]] = None
            text = row["text"].encode(errors="replace")
            files[f"{row['file_name'].rpartition('.')[0]}.txt"] = digest(text)
    # Only the format "files" has the texts.
    found = (name for name, state in zip(files, folder.states(list(files))) if state)
    return {name: None for name in files if not files[name]} | {x: files[x] for x in found}


def compare(fingerprint: Fingerprint, shard: JobShard, reader: ShardReader) -> Comparison:
    """For a record that has no digest of the shard's content."""
    if shard.reads_once:
        return Comparison("unknown")
    if fingerprint.reading is not None:  # an export's
        now = source_digest(shard) if shard.is_tar else fingerprint.source, reader.version(shard)
        return Comparison("same" if now == (fingerprint.source, fingerprint.version) else "differs")
    if first_source_digest(shard) not in (None, fingerprint.source):
        return Comparison("differs")
    return Comparison("same", fingerprint.of(shard, reader) if shard.file else None)


def first_source_digest(shard: JobShard) -> str | None:
    if os.path.isabs(shard.url) or not shard.is_tar:
        return source_digest(shard)
    return digest(os.fsencode(without_credentials(shard.url)))


def journal_heads(job: str, shard: JobShard, now: Fingerprint) -> list[dict[str, Any]]:
    """The first lines with which 0.1.0 may have begun this work."""
    if now.joined or "require" in (now.reading or {}) or shard.reads_once:
        return []
    return [{"settings": job, "source": first_source_digest(shard) or ""}]


def upgraded_journal_line(line: dict[str, Any], field: str) -> dict[str, Any]:
    """0.1.0 wrote bare captions."""
    if "rows" in line:
        return line
    return {
        "rows": {key: {field: text} for key, text in line["captions"].items()},
        "skipped": {key: ("prepare", why) for key, why in line["refused"].items()},
    }
