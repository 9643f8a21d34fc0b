"""The output folder: one JSON file a shard, and the job's records in a hidden folder."""

import contextlib
import errno
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...core.errors import BadData, ConfigError, Skip, StreamShardsError
from ...core.masking import mask
from ...io.atomic import atomic_file, json_bytes, remove_temporaries, temporary_for, write_json
from ...io.fingerprint import digest
from ...transforms.tables.shard_record import RECORDS, ShardRecord
from .journal import Journal
from .roster import Roster
from .shard_files import ShardFiles
from .tally import tally
from .task import Task

FORMAT = 1
_OF_ONE_NAME = (errno.ENAMETOOLONG, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EILSEQ)


class Folder:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self.settings = path, settings
        self.digest = digest(json.dumps(settings, sort_keys=True).encode())
        self.roster = Roster(path)

    @classmethod
    def existing(cls, path: Path) -> "Folder":
        settings = _stored_settings(path)
        if settings is None:
            raise ConfigError(f"{path} is not the output folder of a caption job")
        return cls(path, settings)

    def files(self, name: str) -> ShardFiles:
        return ShardFiles(self.path, name)

    def names(self) -> list[str]:
        return self.roster.names()

    def status(self, names: Iterable[str]) -> dict[str, Any]:
        return {"settings": self.settings, **tally(map(self.files, names), self.digest)}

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
        stored = _stored_settings(self.path)
        if stored is not None and stored != self.settings and not overwrite:
            raise ConfigError(
                f"{self.path} holds captions made with other settings ({self._changes(stored)}). "
                "Name another folder, or pass --overwrite to make them again"
            )

    def claim(self, batch_size: int, overwrite: bool) -> None:
        """Records the job. Of two that start together, the second finds the first's settings."""
        records = self.path / RECORDS
        content = {"format": FORMAT, "settings": self.settings, "first_batch_size": batch_size}
        if not records.exists():
            # A folder cannot take the name of one that has a file in it, so only one rename holds.
            draft = temporary_for(records)
            try:
                write_json(draft / "job", content)
                with contextlib.suppress(OSError):
                    draft.rename(records)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        self.check_settings(overwrite)
        if _stored_settings(self.path) != self.settings:
            write_json(records / "job", content)

    def journal(self, task: Task, found: dict[str, Any], reading: dict[str, Any]) -> Journal:
        owner = {"settings": self.digest, "source": found["source"] or ""}
        owners = [owner | {"whole": found.get("whole"), "require": reading.get("require")}]
        if "require" not in reading and not task.reads_once:
            owners.append(owner | {"source": task.old_source() or ""})
        return Journal(self.files(task.name).path("journal"), owners)

    def finish(
        self,
        task: Task,
        journal: Journal,
        captions: dict[str, Any],
        skipped: list[Skip],
        details: dict[str, Any],
    ) -> None:
        """The output comes last: the shard is done from the moment that it is there."""
        if (stored := _stored_settings(self.path)) not in (None, self.settings):
            raise StreamShardsError(f"another job took {self.path} over, with {stored}")
        files, data = self.files(task.name), json_bytes(captions)
        if journal.was_there:
            remove_temporaries(files.path("done"))
            remove_temporaries(files.output)
        record = ShardRecord(
            settings=self.digest,
            shard=mask(task.url),
            captions=len(captions),
            skipped=[{"key": str(s.key), "stage": s.stage, "reason": s.reason} for s in skipped],
            output=digest(data),
            **details,
        )
        files.write_record(record)
        with atomic_file(files.output) as file:
            file.write(data)
        files.path("failed").unlink(missing_ok=True)
        journal.remove()

    def _changes(self, stored: dict[str, Any]) -> str:
        return "; ".join(
            f"{name} was {stored.get(name)!r}, now {self.settings.get(name)!r}"
            for name in {**stored, **self.settings}
            if stored.get(name) != self.settings.get(name)
        )


def _stored_settings(folder: Path) -> dict[str, Any] | None:
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"the output must be a folder, and {folder} is a file")
    path = folder / RECORDS / "job"
    try:
        job = json.loads(path.read_bytes())
        version = job["format"]
        settings = dict(job["settings"]) if version == FORMAT else None
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"the record {path} is damaged ({error}); remove it") from None
    if settings is None:
        raise ConfigError(f"{folder} has format version {version}; upgrade streamshards")
    return settings
