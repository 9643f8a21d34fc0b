"""Where a journal's lines are kept: in one local file, or in pieces in a store."""

import contextlib
import fcntl
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from ...io.output.locations import LocalLocation, Location

_THREADS = 16


class JournalFile(ABC):
    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def read(self) -> bytes:
        """Empty if there is none."""

    @abstractmethod
    def held(self) -> contextlib.AbstractContextManager[None]:
        """Only inside it may lines be added."""

    @abstractmethod
    def begin(self, sound: bytes) -> None:
        """Makes these lines all that it holds."""

    @abstractmethod
    def append(self, lines: bytes) -> None: ...

    @abstractmethod
    def flush(self) -> None:
        """May run in another thread than `append`, but in one at a time."""

    @abstractmethod
    def remove(self) -> None: ...

    @abstractmethod
    def move_to(self, other: Location) -> None: ...


class AppendedJournal(JournalFile):
    """A line outlives a kill at once, and a crash of the machine after a flush."""

    def __init__(self, location: LocalLocation) -> None:
        self._location, self._path = location, location.path
        self._file: BinaryIO | None = None
        self._unflushed = False

    def exists(self) -> bool:
        return self._location.is_file()

    def read(self) -> bytes:
        try:
            return self._path.read_bytes()
        except OSError:  # any but a missing file is met again by `held`
            return b""

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Waits for any other process that works on the shard, and keeps others out."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            with self._path.open("a+b", buffering=0) as self._file:
                with contextlib.suppress(OSError):  # some network file systems cannot lock
                    fcntl.flock(self._file, fcntl.LOCK_EX)
                if not self._path.exists():  # the last holder removed it
                    continue
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        if not self._path.stat().st_size:
                            self.remove()
                return

    def begin(self, sound: bytes) -> None:
        assert self._file
        # What was read may have been added to or replaced while this process waited.
        self._file.seek(0)
        kept = len(sound) if self._file.read().startswith(sound) else 0
        self._file.truncate(kept)
        self.append(sound[kept:])

    def append(self, lines: bytes) -> None:
        assert self._file
        while lines:
            lines = lines[self._file.write(lines) :]
        self._unflushed = True

    def flush(self) -> None:
        if self._unflushed and self._file:
            self._unflushed = False
            os.fsync(self._file.fileno())

    def remove(self) -> None:
        self._unflushed = False
        self._location.remove()

    def move_to(self, other: Location) -> None:
        assert isinstance(other, LocalLocation)
        self._location.move_to(other)


class PiecedJournal(JournalFile):
    """A folder of numbered objects, one for each flush. It has no lock."""

    def __init__(self, location: Location) -> None:
        self._folder = location
        self._found: list[Location] = []
        self._content = b""
        self._number = 0
        self._waiting: list[bytes] = []

    def exists(self) -> bool:
        return self._folder.is_dir() and bool(self._folder.visible_files())

    def read(self) -> bytes:
        self._found = self._folder.visible_files()
        with ThreadPoolExecutor(_THREADS) as pool:
            self._content = b"".join(pool.map(_content_of, self._found))
        return self._content

    def held(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def begin(self, sound: bytes) -> None:
        if self._content == sound:
            self._number = len(self._found)
        else:
            self.remove()
            self._waiting.append(sound)
        self._content = b""

    def append(self, lines: bytes) -> None:
        self._waiting.append(lines)

    def flush(self) -> None:
        if count := len(self._waiting):
            piece = self._folder / f"{self._number:08d}-{uuid.uuid4().hex[:8]}"
            piece.write(b"".join(self._waiting[:count]))
            del self._waiting[:count]
            self._number += 1

    def remove(self) -> None:
        """The first piece goes first. Without it the others count for nothing."""
        self._waiting.clear()
        if pieces := self._folder.visible_files():
            pieces[0].remove()
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(lambda piece: piece.remove(), pieces[1:]))

    def move_to(self, other: Location) -> None:
        for piece in self._folder.visible_files():
            piece.move_to(other / piece.name)


def journal_file(location: Location) -> JournalFile:
    if isinstance(location, LocalLocation):
        return AppendedJournal(location)
    return PiecedJournal(location)


def _content_of(piece: Location) -> bytes:
    with contextlib.suppress(FileNotFoundError):  # another process has just finished the shard
        return piece.read()
    return b""
