"""One shard's files in the output folder. Nothing else takes an output away."""

import contextlib
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ...core.errors import BadData
from ...core.limits import DEFAULT_LIMITS
from ...core.masking import mask, printable
from ...core.urls import local_path
from ...io.content_digests import END_BYTES, digest, file_stamp
from ...io.output.atomic import json_bytes
from ...io.output.file_names import path_fault
from ...io.output.locations import Location
from ...sidecars.legacy import upgraded_record
from ...sidecars.names import RECORDS, record_path
from ...sidecars.record import ShardRecord
from ...sidecars.rows import FORMATS, Rows, load_rows
from ...sources.job_shards import JobShard
from .description import Layout
from .journal_files import JournalFile, journal_file

log = logging.getLogger("streamshards")
_TAR_BLOCK, _LONGEST_KEPT = 512, 200


@dataclass(frozen=True)
class ShardFiles:
    """`path` is that of the output. Any path here is relative to the folder."""

    folder: Location
    name: str
    path: str
    group: str = "shards"

    @property
    def output(self) -> Location:
        return self.folder / self.path

    @property
    def has_output(self) -> bool:
        return not path_fault(self.path) and self.output.is_file()

    @property
    def journal(self) -> JournalFile:
        return journal_file(self._own("journal"))

    def has(self, kind: str) -> bool:
        return self.journal.exists() if kind == "journal" else self._own(kind).is_file()

    def record(self) -> ShardRecord | None:
        """Raises BadData if it is damaged."""
        record = ShardRecord.read(self._own("done")) if self.has("done") else None
        return record and upgraded_record(record, self.folder, self.name)

    def sound_record(self) -> ShardRecord | None:
        with contextlib.suppress(BadData):
            return self.record()
        return None

    def write_record(self, record: ShardRecord) -> None:
        record.write(self._own("done"))

    def rows(self) -> Rows:
        """Raises BadData if the output is damaged."""
        try:
            rows = load_rows(self.output.read(), self.path.rpartition(".")[2], DEFAULT_LIMITS)
        except (BadData, OSError) as error:
            raise BadData(f"{self.output} is damaged ({error})") from None
        if not all(type(row) is dict for row in rows.values()):
            raise BadData(f"{self.output} is damaged (it holds no objects by key)")
        return rows

    def stamp(self, record: ShardRecord) -> str | None:
        """Changes when a file of the record is written. One small file needs none."""
        paths = self._inside(record.files(self.name))
        states = self.folder.states(paths)
        if None in states:
            raise BadData(f"{self.folder / paths[states.index(None)]} is missing")
        is_small = len(states) == 1 and states[0] and states[0].size <= 2 * END_BYTES
        return None if is_small else digest(ascii(states).encode())

    def edited(self, record: ShardRecord) -> list[str]:
        """Reads the files, and names those that differ. Raises BadData if one is damaged."""
        files = record.files(self.name)
        found = [x for x in self._inside(files) if files[x] and files[x] != self._digest(x)]
        for path, state in zip(found, self.folder.states(found)):
            if state and not state.size and not path.endswith(".txt"):
                raise BadData(f"{self.folder / path} is damaged (it is empty)")
        if self.path in found:
            is_rows = not record.path and (record.format or "json") in FORMATS
            if is_rows and not self.rows() and record.captions:
                raise BadData(f"{self.output} is damaged (it holds no rows)")
            if self.path.startswith(RECORDS) or (record.format == "tar" and self._is_cut_tar()):
                raise BadData(f"{self.output} is damaged (it is not whole)")
        return [str(self.folder / path) for path in found]

    def set_aside(self) -> None:
        """Takes the output away. What is not as the job wrote it moves to `kept/`."""
        record = self.sound_record()
        own, is_untouched = record.files(self.name) if record else {}, False
        with contextlib.suppress(BadData):
            is_untouched = bool(record and record.stamp and record.stamp == self.stamp(record))
        paths = self._inside({self.path: None, **own})
        # The record goes last, so that no output is left without one.
        for path in itertools.compress(paths, self.folder.states(paths)):
            if path.startswith(RECORDS) or (path in own and (is_untouched or own[path] is None)):
                (self.folder / path).remove()
            else:
                self.make_room(path, own.get(path))
        if self.has("done"):
            self._own("done").remove()

    def make_room(self, path: str, harmless: str | None) -> None:
        """Removes the file if its digest is `harmless`, and else moves it to `kept/`."""
        with contextlib.suppress(FileNotFoundError):  # another rank has just done so
            if (found := self._digest(path)) == harmless:
                return (self.folder / path).remove()
            stem, _, format = path.rpartition(".")
            stem = stem if len(os.fsencode(stem)) < _LONGEST_KEPT else digest(os.fsencode(stem))
            copy = self.folder / RECORDS / "kept" / f"{stem}.{found[:8]}.{format}"
            (self.folder / path).move_to(copy)
            told = f"{self.folder / path} is not as this job wrote it. A copy is {copy}"
            log.warning("%s", printable(told))

    def remove_unfinished(self, paths: Iterable[str]) -> None:
        """Those that a journal names, and their temporaries."""
        paths = self._inside(paths)
        self.folder.remove_temporaries([self.path, *paths])
        record = self.sound_record() if self.has_output else None
        for path in set(paths).difference([self.path], record.files(self.name) if record else ()):
            with contextlib.suppress(NotADirectoryError, IsADirectoryError):
                (self.folder / path).remove()

    def move_to(self, other: "ShardFiles") -> None:
        """The record goes last, so that a rank that still finds it can complete the move."""
        record = self.sound_record()
        if record and (record.path or record.output_path(self.name) != self.path):
            return self.set_aside()  # it has the old name inside, or is outdated
        with contextlib.suppress(FileNotFoundError):
            self.output.move_to(other.output)
        with contextlib.suppress(FileNotFoundError):
            self.journal.move_to(other._own("journal"))
        for kind in ("failed", "done"):
            with contextlib.suppress(FileNotFoundError):
                self._own(kind).move_to(other._own(kind))

    def fail(self, shard: JobShard, reason: str, opened: bool = True) -> None:
        """`opened` tells whether any of it could be read."""
        stamp = file_stamp(local_path(shard.url) or "")
        content = {"shard": mask(shard.url), "reason": reason, "opened": opened}
        # The name may be what is at fault, and then the run's own report has to do.
        with contextlib.suppress(FileExistsError, NotADirectoryError, IsADirectoryError):
            self._own("failed").write(json_bytes(content | {"stamp": stamp and stamp.text}))

    def forget_failure(self) -> None:
        self._own("failed").remove()

    def failure(self) -> dict[str, str] | None:
        """The shard and the reason, unless the shard has changed since it failed."""
        failure = self._failure()
        if failure is None:
            return None
        stamp = file_stamp(local_path(failure["shard"]) or "")
        if stamp and failure.get("stamp", stamp.text) != stamp.text:
            return None
        return {"shard": failure["shard"], "reason": failure["reason"]}

    def failed_and_is_gone(self) -> bool:
        if (failure := self._failure()) is None or self.has_output:
            return False
        path = local_path(failure["shard"])
        return not (failure.get("opened", True) if path is None else os.path.exists(path))

    def _own(self, kind: str) -> Location:
        return record_path(self.folder, self.name, kind, self.group)

    def _inside(self, paths: Iterable[str]) -> list[str]:
        """Whatever a record says, nothing outside the folder is touched."""
        return [path for path in paths if not path_fault(path)]

    def _digest(self, path: str) -> str:
        with (self.folder / path).reader() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]

    def _is_cut_tar(self) -> bool:
        with self.output.reader() as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 2 * _TAR_BLOCK))
            return bool(size % _TAR_BLOCK or file.read() != bytes(2 * _TAR_BLOCK))

    def _failure(self) -> dict[str, Any] | None:
        if not self.has("failed"):
            return None
        try:
            failure = dict(json.loads(self._own("failed").read()))
            return failure | {"shard": str(failure["shard"]), "reason": str(failure["reason"])}
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            return {"shard": self.name, "reason": f"the record {self._own('failed')} is damaged"}


def files_of(folder: Location, layout: Layout, name: str) -> ShardFiles:
    return ShardFiles(folder, name, f"{layout.folder}{name}.{layout.format}")


def merged_files(folder: Location, layout: Layout) -> ShardFiles:
    """The file that is made of all outputs is recorded like a shard's. A job may have none."""
    return ShardFiles(folder, "all", layout.merged or "", "merged")


def combined_files(folder: Location, path: str) -> ShardFiles:
    return ShardFiles(folder, path, path, "combined")


def recorded_combined(folder: Location) -> list[ShardFiles]:
    records = (x for x in (folder / RECORDS / "combined").below() if x.endswith(".done"))
    return [combined_files(folder, path.removesuffix(".done")) for path in sorted(records)]
