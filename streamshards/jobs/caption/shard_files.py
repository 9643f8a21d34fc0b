"""One shard's files in the output folder."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import BadData
from ...core.masking import mask
from ...core.urls import local_path
from ...io.atomic import write_json
from ...io.fingerprint import digest, file_stamp
from ...transforms.tables.shard_record import ShardRecord, name_fault, record_path
from .task import Task


@dataclass(frozen=True)
class ShardFiles:
    folder: Path
    name: str

    @property
    def output(self) -> Path:
        return self.folder / f"{self.name}.json"

    @property
    def has_output(self) -> bool:
        return not name_fault(self.name, ".json") and os.path.isfile(self.output)

    def path(self, kind: str) -> Path:
        return record_path(self.folder, self.name, kind)

    def has(self, kind: str) -> bool:
        return os.path.isfile(self.path(kind))

    def record(self) -> ShardRecord | None:
        """Raises BadData if it is damaged."""
        return ShardRecord.read(self.path("done")) if self.has("done") else None

    def write_record(self, record: ShardRecord) -> None:
        content = vars(record).items()
        write_json(self.path("done"), {k: v for k, v in content if v is not None or k == "source"})

    def is_edited(self, record: ShardRecord | None) -> bool:
        """Whether the output is sound but not as it was written. Raises BadData if it is not."""
        try:
            data = self.output.read_bytes()
            if record and record.output == digest(data):
                return False
            captions = json.loads(data)
        except FileNotFoundError:
            raise BadData(f"{self.output} is missing") from None
        except (OSError, ValueError, RecursionError) as error:
            raise BadData(f"{self.output} is damaged ({error})") from None
        if record is None:
            return True
        sound = isinstance(captions, dict) and all(type(c) is dict for c in captions.values())
        if not sound or (record.captions and not captions):
            raise BadData(f"{self.output} is damaged (it holds no captions by key)")
        return record.output is not None or len(captions) != record.captions

    def fail(self, task: Task, reason: str, opened: bool = True) -> None:
        """`opened` tells whether any of it could be read."""
        stamp = file_stamp(task.file) if task.file else None
        content = {"shard": mask(task.url), "reason": reason, "opened": opened}
        # The name may be what is at fault, and then the run's own report has to do.
        with contextlib.suppress(FileExistsError, NotADirectoryError, IsADirectoryError):
            write_json(self.path("failed"), content | {"stamp": stamp and stamp.text})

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

    def withdraw(self) -> None:
        """Takes away the output and then its record, so that no output is left without one."""
        if self.has_output:
            self.output.unlink(missing_ok=True)
        if self.has("done"):
            self.path("done").unlink(missing_ok=True)

    def move_to(self, other: "ShardFiles") -> None:
        """The record goes last, so that a rank that still finds it can complete the move."""
        paths = [(self.path(kind), other.path(kind)) for kind in ("journal", "failed", "done")]
        for old, new in [(self.output, other.output), *paths]:
            with contextlib.suppress(FileNotFoundError):
                old.stat()
                new.parent.mkdir(parents=True, exist_ok=True)
                old.rename(new)

    def _failure(self) -> dict[str, Any] | None:
        if not self.has("failed"):
            return None
        try:
            failure = dict(json.loads(self.path("failed").read_bytes()))
            return failure | {"shard": str(failure["shard"]), "reason": str(failure["reason"])}
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            return {"shard": self.name, "reason": f"the record {self.path('failed')} is damaged"}
