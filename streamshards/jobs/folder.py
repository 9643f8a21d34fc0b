"""The output folder: one file a shard, and the job's records in a hidden folder."""

import contextlib
import errno
import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..core.errors import BadData, ConfigError, Skip, StreamShardsError
from ..core.masking import mask, printable
from ..io.content_digests import digest
from ..io.output.atomic import json_bytes, temporary_for, write_json
from ..io.output.locations import LocalLocation, Location, RemoteLocation, location_of
from ..sidecars.record import RECORDS, ShardRecord
from ..sidecars.rows import Rows, dump_rows
from .activity import pace
from .journal import Journal
from .roster import Roster
from .shard_files import ShardFiles
from .tally import count_flags, tally
from .task import Task

log = logging.getLogger("streamshards")
FORMAT = 1
OUTPUT_FORMAT = "output_format"  # among the settings, unless it is JSON
_REFUSED = "refused"
_OF_ONE_NAME = (errno.ENAMETOOLONG, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EILSEQ)


class Folder:
    def __init__(self, path: Location, settings: dict[str, Any]) -> None:
        self.path, self.settings = path, settings
        self.digest = digest(json.dumps(settings, sort_keys=True).encode())
        self.format = settings.get(OUTPUT_FORMAT, "json")
        self.roster = Roster(path, self.format)

    @classmethod
    def existing(cls, out: str | os.PathLike[str]) -> "Folder":
        settings = stored_settings(path := location_of(out))
        if settings is None:
            raise ConfigError(f"{path} is not the output folder of a job")
        return cls(path, settings)

    def files(self, name: str) -> ShardFiles:
        return ShardFiles(self.path, name, self.format)

    def names(self) -> list[str]:
        return self.roster.names()

    def status(self, names: Iterable[str]) -> dict[str, Any]:
        counts = tally(map(self.files, names), self.digest)
        return {"settings": self.settings, **counts, **pace(self.path, counts["remaining"])}

    @contextlib.contextmanager
    def writing(self, one_shard: bool = False) -> Iterator[None]:
        """For `one_shard`, a fault that lies in its name is raised as BadData."""
        try:
            yield
        except OSError as error:
            if one_shard and error.errno in _OF_ONE_NAME:
                raise BadData(f"its output cannot be written: {error}") from error
            raise StreamShardsError(
                f"cannot write to {self.path}: {error.strerror}. Finished work is kept; mend that "
                "and run the same command again"
            ) from error

    def check_settings(self, overwrite: bool) -> None:
        stored = stored_settings(self.path)
        if stored not in (None, self.settings) and not overwrite and not self._is_unused():
            raise ConfigError(
                f"{self.path} holds work made with other settings ({self._changes(stored or {})}). "
                "Name another folder, or pass --overwrite to make it again"
            )

    def claim(self, batch_size: int | None, overwrite: bool) -> None:
        """Records the job. Of two that start together, the second finds the first's settings."""
        records = self.path / RECORDS
        content = {"format": FORMAT, "settings": self.settings, "first_batch_size": batch_size}
        if isinstance(job := records / "job", RemoteLocation):
            if not job.is_file():
                job.create(json_bytes(content))
        elif isinstance(records, LocalLocation) and not records.is_dir():
            # A folder cannot take the name of one that has a file in it, so only one rename holds.
            draft = temporary_for(records.path)
            try:
                write_json(draft / "job", content)
                with contextlib.suppress(OSError):
                    draft.rename(records.path)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        self.check_settings(overwrite)
        if stored_settings(self.path) != self.settings:
            job.write(json_bytes(content))
        if (records / _REFUSED).is_file():
            (records / _REFUSED).remove()

    def note_refusal(self) -> None:
        """A job that was refused before it had made anything does not keep others out."""
        with contextlib.suppress(OSError, StreamShardsError):
            if stored_settings(self.path) == self.settings and not self._has_work():
                (self.path / RECORDS / _REFUSED).write(b"")

    def _is_unused(self) -> bool:
        return (self.path / RECORDS / _REFUSED).is_file() and not self._has_work()

    def _has_work(self) -> bool:
        shards = self.path / RECORDS / "shards"
        return any((state := (shards / name).state()) and state.size for name in shards.below())

    def journal(self, task: Task, found: dict[str, Any], reading: dict[str, Any]) -> Journal:
        owner = {"settings": self.digest, "source": found["source"] or ""}
        owners = [owner | {"whole": found.get("whole"), "require": reading.get("require")}]
        if found.get("joined"):
            owners[0]["joined"] = found["joined"]
        elif "require" not in reading and not task.reads_once:
            owners.append(owner | {"source": task.old_source() or ""})
        return Journal(self.files(task.name).journal, owners, self.settings.get("field", ""))

    def set_aside(self, name: str) -> None:
        """Takes away an output that is to be made again, and keeps a copy of what is not ours."""
        files = self.files(name)
        try:
            record = files.record()
        except BadData:
            record = None
        if record and (earlier := record.format or "json") != self.format:
            self._remove_output(ShardFiles(self.path, name, earlier), record)
            record = None
        self._remove_output(files, record)
        files.withdraw()

    def _remove_output(self, files: ShardFiles, record: ShardRecord | None) -> None:
        if not files.has_output:
            return
        try:
            is_ours = not files.is_edited(record)
        except BadData:  # an edit may have left it unreadable
            is_ours = False
        if not is_ours:
            told = f"{files.output} is not as this job wrote it. A copy is {files.keep_copy()}"
            log.warning("%s", printable(told))
        files.output.remove()

    def finish(
        self,
        task: Task,
        journal: Journal,
        rows: Rows,
        types: Mapping[str, Any],
        skipped: list[Skip],
        details: dict[str, Any],
    ) -> None:
        """The output comes last: the shard is done from the moment that it is there."""
        if (stored := stored_settings(self.path)) not in (None, self.settings):
            raise StreamShardsError(f"another job took {self.path} over, with {stored}")
        files, data = self.files(task.name), dump_rows(rows, self.format, types)
        if journal.was_there:
            files.path("done").remove_temporaries()
            files.output.remove_temporaries()
        record = ShardRecord(
            settings=self.digest,
            shard=mask(task.url),
            captions=len(rows),
            skipped=[{"key": str(s.key), "stage": s.stage, "reason": s.reason} for s in skipped],
            output=digest(data),
            format=self.settings.get(OUTPUT_FORMAT),
            flags=count_flags(rows) or None,
            **details,
        )
        files.write_record(record)
        files.output.write(data)
        files.path("failed").remove()
        journal.remove()

    def _changes(self, stored: dict[str, Any]) -> str:
        return "; ".join(
            f"{name} was {stored.get(name)!r}, now {self.settings.get(name)!r}"
            for name in {**stored, **self.settings}
            if stored.get(name) != self.settings.get(name)
        )


def stored_settings(folder: Location) -> dict[str, Any] | None:
    if folder.is_file():
        raise ConfigError(f"the output must be a folder, and {folder} is a file")
    path = folder / RECORDS / "job"
    try:
        job = json.loads(path.read())
        version = job["format"]
        settings = dict(job["settings"]) if version == FORMAT else None
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"the record {path} is damaged ({error}); remove it") from None
    if settings is None:
        raise ConfigError(f"{folder} has format version {version}; upgrade streamshards")
    return settings
