"""The output folder: one JSON file a shard, and the job's records in a hidden folder."""

import contextlib
import glob
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...core.errors import ConfigError, Skip, StreamShardsError
from ...core.masking import mask, without_credentials
from ...io.atomic import write_json
from .journal import Journal

FORMAT = 1
RECORDS = ".streamshards"
_SAMPLED_BYTES = 1 << 16


class Task(NamedTuple):
    """A shard, and the name of its output."""

    url: str
    name: str

    def source(self) -> str | None:
        """A file is known by its size and both ends, so that it may move. None if it is gone."""
        if not os.path.isabs(self.url):
            return _digest(os.fsencode(without_credentials(self.url)))
        if not os.path.isfile(self.url):
            return None
        try:
            with open(self.url, "rb") as file:
                start, size = file.read(_SAMPLED_BYTES), file.seek(0, os.SEEK_END)
                file.seek(max(0, size - _SAMPLED_BYTES))
                return _digest(b"%d %b %b" % (size, start, file.read()))
        except OSError:
            return None


class Folder:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self.settings = path, settings
        self._records = path / RECORDS
        self._digest = _digest(json.dumps(settings, sort_keys=True).encode())

    @classmethod
    def existing(cls, path: Path) -> "Folder":
        settings = _stored_settings(path)
        if settings is None:
            raise ConfigError(f"{path} is not the output folder of a caption job")
        return cls(path, settings)

    def output(self, name: str) -> Path:
        return self.path / f"{name}.json"

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StreamShardsError(
                f"cannot write to {self.path}: {error.strerror}. Finished work is kept; mend that "
                "and run the same command again"
            ) from error

    def to_do(self, tasks: list[Task], overwrite: bool) -> list[Task]:
        """Changes nothing. Raises if the folder holds other work, unless `overwrite`."""
        stored = _stored_settings(self.path)
        if stored not in (None, self.settings) and not overwrite:
            assert stored is not None
            changes = "; ".join(
                f"{name} was {stored.get(name)!r}, now {self.settings.get(name)!r}"
                for name in {**stored, **self.settings}
                if stored.get(name) != self.settings.get(name)
            )
            raise ConfigError(
                f"{self.path} holds captions made with other settings ({changes}). Name another "
                "folder, or pass --overwrite to make them again"
            )
        return [task for task in tasks if not self._is_done(task, overwrite)]

    def begin(self, everything: list[Task], to_do: list[Task], batch_size: int) -> None:
        """Records the job, and takes away the outputs that are to be made again."""
        if _stored_settings(self.path) != self.settings:
            content = {"format": FORMAT, "settings": self.settings, "first_batch_size": batch_size}
            write_json(self._records / "job", content)
        names = [task.name for task in everything]
        listing = self._records / "lists" / _digest(json.dumps(names).encode())
        if not listing.exists():
            write_json(listing, names)
        for task in to_do:
            self.output(task.name).unlink(missing_ok=True)

    def journal(self, task: Task, source: str | None) -> Journal:
        owner = {"settings": self._digest, "source": source or ""}
        return Journal(self._file(task.name, "journal"), owner)

    def finish(
        self, task: Task, source: str | None, captions: dict[str, Any], skipped: list[Skip]
    ) -> None:
        """The output comes last: the shard is done from the moment that it is there."""
        record, output = self._file(task.name, "done"), self.output(task.name)
        if record.exists() or self._file(task.name, "journal").exists():
            _remove_temporaries(record, output)
        content = {
            "settings": self._digest,
            "source": source,
            "shard": mask(task.url),
            "captions": len(captions),
            "skipped": [{"key": s.key, "stage": s.stage, "reason": s.reason} for s in skipped],
        }
        write_json(record, content)
        write_json(output, captions)
        for kind in ("journal", "failed"):
            self._file(task.name, kind).unlink(missing_ok=True)

    def fail(self, task: Task, reason: str) -> None:
        write_json(self._file(task.name, "failed"), {"shard": mask(task.url), "reason": reason})

    def names(self) -> list[str]:
        """Of all shards that any run was given."""
        lists = (path for path in (self._records / "lists").glob("*") if path.name[0] != ".")
        return list(dict.fromkeys(name for path in sorted(lists) for name in _read(path)))

    def status(self, names: Iterable[str]) -> dict[str, Any]:
        done = captions = 0
        failed, remaining = {}, []
        skips: Counter[str] = Counter()
        for name in names:
            record = _read(self._file(name, "done"))
            if self.output(name).exists() and (not record or record["settings"] == self._digest):
                done += 1
                captions += record["captions"] if record else 0
                skips.update(map(_kind_of_skip, record["skipped"] if record else ()))
            elif failure := _read(self._file(name, "failed")):
                failed[name] = failure
            else:
                remaining.append(name)
        return {
            "settings": self.settings,
            "shards": done + len(failed) + len(remaining),
            "done": done,
            "failed": failed,
            "remaining": len(remaining),
            "begun": sum(self._file(name, "journal").exists() for name in remaining),
            "captions": captions,
            "skipped": dict(skips.most_common()),
        }

    def _is_done(self, task: Task, overwrite: bool) -> bool:
        output = self.output(task.name)
        if not output.exists():
            return False
        record = _read(self._file(task.name, "done"))
        if record is None:  # from elsewhere, and trusted if it is whole
            return not overwrite and _is_whole(output)
        if task.source() not in (None, record["source"]):
            if overwrite:
                return False
            raise ConfigError(
                f"{output} was made from {record['shard']}, and {mask(task.url)} is another shard "
                "or has changed. Name another folder, or pass --overwrite to make it again"
            )
        return bool(record["settings"] == self._digest)

    def _file(self, name: str, kind: str) -> Path:
        return self._records / "shards" / f"{name}.{kind}"


def _stored_settings(folder: Path) -> dict[str, Any] | None:
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"the output must be a folder, and {folder} is a file")
    job = _read(folder / RECORDS / "job")
    if job is not None and job.get("format") != FORMAT:
        raise ConfigError(f"{folder} has format version {job.get('format')}; upgrade streamshards")
    return None if job is None else dict(job["settings"])


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise ConfigError(f"the record {path} is damaged ({error}); remove it") from None


def _is_whole(output: Path) -> bool:
    try:
        return isinstance(json.loads(output.read_bytes()), dict)
    except ValueError:
        return False


def _remove_temporaries(*paths: Path) -> None:
    for path in paths:
        for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
            leftover.unlink(missing_ok=True)


def _kind_of_skip(skip: dict[str, str]) -> str:
    """The reason without what is particular to the sample."""
    reason = re.sub(r"""b?(?<!\w)'.*'|b'.*'|b?".*"|\(.*\)""", "...", skip["reason"])
    return f"{skip['stage']}: {re.sub(r'[0-9][0-9,]*', 'N', reason)}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
