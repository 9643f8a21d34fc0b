"""One shard's files in the output folder."""

import contextlib
import json
import os
from dataclasses import dataclass
from typing import Any

from ..core.errors import BadData
from ..core.limits import DEFAULT_LIMITS
from ..core.masking import mask
from ..core.urls import local_path
from ..io.content_digests import digest, file_stamp
from ..io.output.atomic import json_bytes
from ..io.output.locations import Location
from ..sidecars.record import RECORDS, ShardRecord, name_fault, record_path
from ..sidecars.rows import Rows, load_rows
from .journal_files import JournalFile, journal_file
from .task import Task


@dataclass(frozen=True)
class ShardFiles:
    folder: Location
    name: str
    format: str = "json"

    @property
    def output(self) -> Location:
        return self.folder / f"{self.name}.{self.format}"

    @property
    def has_output(self) -> bool:
        return not name_fault(self.name, f".{self.format}") and self.output.is_file()

    @property
    def journal(self) -> JournalFile:
        return journal_file(self.path("journal"))

    def path(self, kind: str) -> Location:
        return record_path(self.folder, self.name, kind)

    def has(self, kind: str) -> bool:
        return self.journal.exists() if kind == "journal" else self.path(kind).is_file()

    def record(self) -> ShardRecord | None:
        """Raises BadData if it is damaged."""
        return ShardRecord.read(self.path("done")) if self.has("done") else None

    def write_record(self, record: ShardRecord) -> None:
        content = vars(record).items()
        kept = {name: value for name, value in content if value is not None or name == "source"}
        self.path("done").write(json_bytes(kept))

    def rows(self) -> Rows:
        """Raises BadData if the output is damaged."""
        return self._parsed(self._output_bytes())

    def is_edited(self, record: ShardRecord | None) -> bool:
        """Whether the output is sound but not as it was written. Raises BadData if it is not."""
        data = self._output_bytes()
        if record is None or record.output == digest(data):
            return record is None
        rows = self._parsed(data)
        if record.captions and not rows:
            raise BadData(f"{self.output} is damaged (it holds no rows)")
        return record.output is not None or len(rows) != record.captions

    def fail(self, task: Task, reason: str, opened: bool = True) -> None:
        """`opened` tells whether any of it could be read."""
        stamp = file_stamp(task.file) if task.file else None
        content = {"shard": mask(task.url), "reason": reason, "opened": opened}
        # The name may be what is at fault, and then the run's own report has to do.
        with contextlib.suppress(FileExistsError, NotADirectoryError, IsADirectoryError):
            self.path("failed").write(json_bytes(content | {"stamp": stamp and stamp.text}))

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

    def keep_copy(self) -> Location:
        """Of the output, under a name that no other content has."""
        data = self.output.read()
        name = self.name if len(os.fsencode(self.name)) < 200 else digest(os.fsencode(self.name))
        copy = self.folder / RECORDS / "kept" / f"{name}.{digest(data)[:8]}.{self.format}"
        copy.write(data)
        return copy

    def withdraw(self) -> None:
        """Takes away the output and then its record, so that no output is left without one."""
        if self.has_output:
            self.output.remove()
        if self.has("done"):
            self.path("done").remove()

    def move_to(self, other: "ShardFiles") -> None:
        """The record goes last, so that a rank that still finds it can complete the move."""
        with contextlib.suppress(FileNotFoundError):
            self.output.move_to(other.output)
        with contextlib.suppress(FileNotFoundError):
            self.journal.move_to(other.path("journal"))
        for kind in ("failed", "done"):
            with contextlib.suppress(FileNotFoundError):
                self.path(kind).move_to(other.path(kind))

    def _output_bytes(self) -> bytes:
        try:
            return self.output.read()
        except FileNotFoundError:
            raise BadData(f"{self.output} is missing") from None
        except OSError as error:
            raise BadData(f"{self.output} is damaged ({error})") from None

    def _parsed(self, data: bytes) -> Rows:
        try:
            rows = load_rows(data, self.format, DEFAULT_LIMITS)
        except BadData as error:
            raise BadData(f"{self.output} is damaged ({error})") from None
        if not all(type(row) is dict for row in rows.values()):
            raise BadData(f"{self.output} is damaged (it holds no objects by key)")
        return rows

    def _failure(self) -> dict[str, Any] | None:
        if not self.has("failed"):
            return None
        try:
            failure = dict(json.loads(self.path("failed").read()))
            return failure | {"shard": str(failure["shard"]), "reason": str(failure["reason"])}
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            return {"shard": self.name, "reason": f"the record {self.path('failed')} is damaged"}
