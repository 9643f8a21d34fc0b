"""The finished batches of an unfinished shard, one JSON line each."""

import contextlib
import json
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..sidecars.rows import Rows
from .journal_files import JournalFile


class Results(NamedTuple):
    """A row for each key that was done, and a stage and a reason for each that was skipped."""

    rows: Rows
    skipped: dict[str, tuple[str, str]]


class Journal:
    """The first line says whose work it is. A journal of other work counts as empty.

    `owners` are the first lines that it accepts, and it writes the first of them. `field` is the
    column of a journal that holds bare captions.
    """

    def __init__(self, file: JournalFile, owners: list[dict[str, Any]], field: str) -> None:
        self.rows: Rows = {}
        self.skipped: dict[str, tuple[str, str]] = {}
        self._digests: dict[str, str] = {}
        self._file, self._field = file, field
        self._held_back: list[bytes] = []
        self._is_open = False
        self._adding, self._flushing = threading.Lock(), threading.Lock()
        head, *lines = file.read().splitlines(keepends=True) or [b""]
        self.was_there = bool(head) or file.exists()
        heads = list(map(_line, owners))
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
                if self._sound is not None:
                    self._file.begin(self._sound)
                lines, self._sound, self._held_back = b"".join(self._held_back), None, []
                self._file.append(lines)

    def flush(self) -> None:
        with self._flushing:
            if self._is_open:
                self._file.flush()

    def remove(self) -> None:
        with self._flushing:
            self._file.remove()

    def _take(self, line: bytes) -> bool:
        try:
            batch = json.loads(line)
            if "rows" in batch:
                rows = {key: dict(row) for key, row in batch["rows"].items()}
                skipped = {key: (at, why) for key, (at, why) in batch.get("skipped", {}).items()}
            else:
                rows = {key: {self._field: text} for key, text in batch["captions"].items()}
                skipped = {key: ("prepare", why) for key, why in batch["refused"].items()}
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
    return json.dumps(value).encode() + b"\n"
