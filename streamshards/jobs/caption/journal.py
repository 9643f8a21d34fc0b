"""The finished batches of an unfinished shard, one JSON line each."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO


class Journal:
    """The first line says whose work it is. A journal of other work counts as empty.

    `owners` are the first lines that it accepts, and it writes the first of them.
    """

    def __init__(self, path: Path, owners: list[dict[str, Any]]) -> None:
        self.captions: dict[str, str] = {}
        self.refused: dict[str, str] = {}
        self._digests: dict[str, str] = {}
        self._path, self._head = path, _line(owners[0])
        self._file: BinaryIO | None = None
        self._sound = b""
        self._stored: bytes | None = None  # what the file held, until the first write
        self.was_there = os.path.isfile(path)
        try:
            head, *lines = path.read_bytes().splitlines(keepends=True) or [b""]
        except OSError:  # any but a missing file is met again by `held`
            return
        if head in map(_line, owners):
            sound = [head]
            for line in lines:
                if not line.endswith(b"\n") or not self._take(line):
                    break  # the write that a kill or a full disk cut short
                sound.append(line)
            self._sound = b"".join(sound)

    def has(self, key: str, digest: str | None) -> bool:
        """Whether the sample is finished. One that has changed since is forgotten."""
        if self._digests.get(key, digest) != digest:
            self.captions.pop(key, None)
            self.refused.pop(key, None)
        return key in self.captions or key in self.refused

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Waits for any other process that is captioning the shard, and keeps others out."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            with self._path.open("a+b", buffering=0) as file:
                with contextlib.suppress(OSError):  # some network file systems cannot lock
                    fcntl.flock(file, fcntl.LOCK_EX)
                if not self._path.exists():  # the last holder removed it
                    continue
                file.seek(0)
                self._file, self._stored = file, file.read()
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        if not self._path.stat().st_size:
                            self.remove()
                return

    def add(
        self,
        captions: dict[str, str],
        refused: dict[str, str],
        digests: dict[str, str],
        durable: bool,
    ) -> None:
        batch = {"captions": captions, "refused": refused}
        line = _line({**batch, "digests": digests} if digests else batch)
        self._take(line)
        if durable:
            assert self._file
            if self._stored is not None:
                # What was read may have been added to or replaced while this process waited.
                kept = len(self._sound) if self._stored.startswith(self._sound) else 0
                self._file.truncate(kept)
                line, self._stored = (self._sound or self._head)[kept:] + line, None
            while line:
                line = line[self._file.write(line) :]
            os.fsync(self._file.fileno())

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def _take(self, line: bytes) -> bool:
        try:
            batch = json.loads(line)
            captions, refused = dict(batch["captions"]), dict(batch["refused"])
            self._digests.update(batch.get("digests", {}))
        except (ValueError, KeyError, TypeError):
            return False
        for key in (*captions, *refused):
            self.captions.pop(key, None)
            self.refused.pop(key, None)
        self.captions.update(captions)
        self.refused.update(refused)
        return True


def journal_source(path: Path) -> str | None:
    """The source that its first line names."""
    try:
        with path.open("rb") as file:
            return str(json.loads(file.readline())["source"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"
