"""A source as the runtime reads it: from a cursor, and only the samples that a rank wants."""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from ...core.concurrency import CancelScope
from ...core.errors import BadData, ShardError
from ...core.limits import DEFAULT_LIMITS, Limits
from ...core.members import Need
from ...core.source import Source
from ...core.urls import ShardUrl

# A place from which reading can start: a byte offset, and the number of the sample found there.
Cursor: TypeAlias = tuple[int, int]


class Entry:
    """A sample as it is read. `sample` is None if it is not wanted, and `size` is its bytes."""

    __slots__ = ("cursor", "key", "met", "number", "problem", "sample", "size")
    cursor: Cursor

    def __init__(self, number: int, key: str, sample: dict[str, Any] | None) -> None:
        self.number, self.key, self.sample = number, key, sample
        self.problem: str | Exception | None = None
        self.met = self.size = 0


Entries: TypeAlias = Generator[Entry | ShardError, None, None]


class PartRequest(NamedTuple):
    """What to read of part number `part`. With no `wanted`, all samples from the cursor on."""

    part: int
    cursor: Cursor
    wanted: Callable[[int], bool] | None
    needs: tuple[Need, ...]
    scope: CancelScope


class SeekingSource(Source):
    """The methods that a source may have beyond the public ones."""

    urls: Sequence[ShardUrl]
    limits: Limits = DEFAULT_LIMITS

    @abstractmethod
    def entries(self, request: PartRequest, cleanup: contextlib.ExitStack) -> Entries:
        """It may start fetching at once. A broken part ends with its error."""

    @abstractmethod
    def count_at(self, part: int) -> int:
        """Raises the TypeError of an unknown length."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """JSON that must be equal for a state to fit."""

    def salt_at(self, part: int, salt: int) -> int:
        """For the draws of the part's samples."""
        return salt

    def parts(self) -> Sequence[ShardUrl]:
        return self.urls

    def read(self, part: Any, start: int) -> Iterator[dict[str, Any] | Exception]:
        request = PartRequest(self.urls.index(part), (0, 0), start.__le__, (), CancelScope())
        with contextlib.closing(OpenPart(self, request, 0)) as opened:
            for entry in iter(opened.next, None):
                if not isinstance(entry, Entry):
                    raise entry
                yield BadData(entry.problem) if entry.problem else entry.sample or {}


class OpenPart:
    """`next()` gives an entry, the part's error, or None at the end."""

    def __init__(self, source: SeekingSource, request: PartRequest, salt: int) -> None:
        self.number, self.url = request.part, str(source.urls[request.part])
        self.salt = source.salt_at(request.part, salt)
        self._cleanup = contextlib.ExitStack()
        entries = source.entries(request, self._cleanup)
        self._cleanup.callback(entries.close)
        self.next = functools.partial(next, entries, None)

    def close(self) -> None:
        self._cleanup.close()
