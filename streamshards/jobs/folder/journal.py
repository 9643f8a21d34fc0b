"""The finished batches of an unfinished shard, one JSON line each."""

import base64
import contextlib
import json
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...sidecars import legacy
from ...sidecars.fingerprint import Fingerprint
from ...sidecars.rows import Rows
from ...sources.job_shards import JobShard
from .description import Description
from .journal_files import JournalFile

_BYTES = "\0bytes"  # the only key of an object that stands for bytes


class Results(NamedTuple):
    """A row for each key that was done, and a stage and a reason for each that was skipped."""

    rows: Rows
    skipped: dict[str, tuple[str, str]]


class Journal:
    """The first line says whose work it is. A journal of other work counts as empty."""

    def __init__(
        self, file: JournalFile, job: Description, shard: JobShard, now: Fingerprint
    ) -> None:
        self.rows: Rows = {}
        self.skipped: dict[str, tuple[str, str]] = {}
        self._digests: dict[str, str] = {}
        self._file, self._field = file, job.settings.get("field", "")
        self._held_back: list[bytes] = []
        self._is_open = False
        self._adding, self._flushing = threading.Lock(), threading.Lock()
        head, *lines = file.read().splitlines(keepends=True) or [b""]
        self.was_there = bool(head) or file.exists()
        owner = {"settings": job.digest, "source": now.source or "", "whole": now.whole}
        owner |= {"require": (now.reading or {}).get("require")}
        owner |= {"joined": now.joined} if now.joined else {}
        heads = list(map(_line, [owner, *legacy.journal_heads(job.digest, shard, now)]))
        sound = [head if head in heads else heads[0]]
        for line in lines if head in heads else ():
            # Two processes may each have begun it in a store.
            if line not in heads and not (line.endswith(b"\n") and self._take(line)):
                break  # the write that a kill or a full disk cut short
            sound.append(line)
        self._sound: bytes | None = b"".join(sound)

    def has(self, key: str, digest: str | None) -> bool:
        """Whether the sample is finished. One that has changed since is forgotten."""
        if self._digests.get(key, digest) != digest:
            self.rows.pop(key, None)
            self.skipped.pop(key, None)
        return key in self.rows or key in self.skipped

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._file.held():
            self._is_open = True
            try:
                yield
            finally:
                with self._flushing, self._adding:
                    self._is_open = False
                    self._file.flush()

    def add(self, results: Results, digests: dict[str, str], durable: bool) -> None:
        """What is not `durable` is written only with the next results that are."""
        batch = {"rows": results.rows, "skipped": results.skipped, "digests": digests}
        line = _line({name: part for name, part in batch.items() if part or name == "rows"})
        with self._adding:
            self._note(results, digests)
            self._held_back.append(line)
            if durable and self._is_open:
                lines, self._held_back = b"".join(self._held_back), []
                self._write(lines)

    def announce(self, paths: Sequence[str]) -> None:
        """Names files before they are written, so that a rerun knows them for the job's own."""
        with self._adding:
            if self._is_open:
                self._write(_line({"files": paths, "rows": {}}))

    def announced(self) -> list[str]:
        """Whose work it may be, and as it is now."""
        paths: list[str] = []
        for line in self._file.read().splitlines():
            with contextlib.suppress(ValueError):
                paths += json.loads(line)["files"] if line.startswith(b'{"files": ') else []
        return paths

    def flush(self) -> None:
        with self._flushing:
            if self._is_open:
                self._file.flush()

    def remove(self) -> None:
        with self._flushing:
            self._file.remove()

    def _write(self, lines: bytes) -> None:
        if self._sound is not None:
            self._file.begin(self._sound)
        self._sound = None
        self._file.append(lines)

    def _take(self, line: bytes) -> bool:
        try:
            batch = json.loads(line, object_hook=_with_bytes)
            batch = legacy.upgraded_journal_line(batch, self._field)
            rows = {key: dict(row) for key, row in batch["rows"].items()}
            skipped = {key: (at, why) for key, (at, why) in batch.get("skipped", {}).items()}
            self._note(Results(rows, skipped), dict(batch.get("digests", {})))
        except (ValueError, KeyError, TypeError, AttributeError):
            return False
        return True

    def _note(self, results: Results, digests: dict[str, str]) -> None:
        for key in (*results.rows, *results.skipped):
            self.rows.pop(key, None)
            self.skipped.pop(key, None)
        self.rows.update(results.rows)
        self.skipped.update(results.skipped)
        self._digests.update(digests)


def journal_source(file: JournalFile) -> str | None:
    """The source that its first line names."""
    try:
        return str(json.loads(file.read().partition(b"\n")[0])["source"])
    except (ValueError, KeyError, TypeError):
        return None


def _line(value: Any) -> bytes:
    text = json.dumps(value, default=lambda data: {_BYTES: base64.b64encode(data).decode()})
    return text.encode() + b"\n"


def _with_bytes(content: dict[str, Any]) -> Any:
    return base64.b64decode(content[_BYTES]) if _BYTES in content else content
