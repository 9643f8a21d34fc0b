"""A source as the runtime reads it: from a cursor, and only the samples that a rank wants."""

import contextlib
import functools
import warnings
import zlib
from abc import abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, runtime_checkable

from ...contracts.source import Source
from ...core.concurrency import CancelScope
from ...core.errors import BadData, MalformedData, ShardError, StateError
from ...core.limits import DEFAULT_LIMITS, Limits
from ...core.masking import mask
from ...core.members import Need
from ...core.seeds import repeats_among
from ...core.urls import ShardUrl, local_path
from ...io.content_digests import digest, file_stamp
from ..job_shards import JobShard, shortest_names, with_distinct_names

# A place from which reading can start: a byte offset, the number of the sample found there, and
# how many lower numbers no sample has.
Cursor: TypeAlias = tuple[int, int, int]
START: Cursor = (0, 0, 0)
# Asked with a sample's number, and with how many samples come before it.
Wanted: TypeAlias = Callable[[int, int], bool]


class Entry:
    """A sample as it is read. `sample` is None if it is not wanted, and `size` is its bytes."""

    __slots__ = ("cursor", "key", "met", "number", "of_url", "problem", "sample", "size")
    cursor: Cursor

    def __init__(self, number: int, key: str, sample: dict[str, Any] | None) -> None:
        self.number, self.key, self.sample = number, key, sample
        self.problem: str | Exception | None = None
        self.met = self.size = 0
        self.of_url: Collection[str] = ()  # fields that come from the part's URL, not its content


Entries: TypeAlias = Generator[Entry | ShardError, None, None]


class PartRequest(NamedTuple):
    """What to read of part number `part`. With no `wanted`, all samples from the cursor on."""

    part: int
    cursor: Cursor
    wanted: Wanted | None
    needs: tuple[Need, ...]
    scope: CancelScope


class SeekingSource(Source):
    """The methods that a source may have beyond the public ones."""

    urls: Sequence[ShardUrl]
    limits: Limits = DEFAULT_LIMITS
    grows: ClassVar[bool] = False  # so a job brings a changed part up to date, and does not refuse

    @abstractmethod
    def entries(self, request: PartRequest, cleanup: contextlib.ExitStack) -> Entries:
        """It may start fetching at once. A broken part ends with its error."""

    @abstractmethod
    def count_at(self, part: int) -> int:
        """Raises the TypeError of an unknown length."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """JSON that must be equal for a state to fit."""

    def pairing(self) -> str:
        """The settings by which a part is cut into samples."""
        return ""

    def arguments(self) -> dict[str, Any]:
        """JSON of those that decide a part's samples, with the `kind` that takes them."""
        return {}

    def for_job(self, known: Sequence[str], is_older: bool) -> "SeekingSource":
        return self

    def job_shards(self) -> list[JobShard]:
        urls = list(map(str, self.urls))
        return with_distinct_names(map(JobShard, urls, shortest_names(urls), range(len(urls))))

    def check_cut(self, known: Sequence[str]) -> None:
        """Raises if a job's folder has by now been begun with other shards of this data."""

    def version(self, shard: JobShard) -> str | None:
        """Stays the same while the shard does. None if only reading it can tell."""
        try:
            stated = self.fingerprint(self.part_at(shard.part))
        except OSError:  # reading will meet the same fault
            return None
        stated = file_stamp(local_path(shard.url) or "") if stated is None else stated
        return None if stated is None else digest(ascii(stated).encode())

    def namesakes_before(self, part: int) -> int:
        """How many earlier parts have the same name and keys, and so would get the same draws."""
        return self._repeats.get(part, 0)

    @functools.cached_property
    def _repeats(self) -> dict[int, int]:
        return repeats_among(self.urls)

    def parts(self) -> Sequence[ShardUrl]:
        return self.urls

    def part_at(self, number: int) -> Any:
        return self.urls[number]

    def read(self, part: Any, start: int) -> Iterator[dict[str, Any] | Exception]:
        request = PartRequest(
            self.urls.index(part), START, lambda _, n: n >= start, (), CancelScope()
        )
        with contextlib.closing(OpenPart(self, request, 0, {})) as opened:
            for entry in iter(opened.next, None):
                if not isinstance(entry, Entry):
                    raise entry
                yield BadData(entry.problem) if entry.problem else entry.sample or {}


@runtime_checkable
class JobSource(Protocol):
    """An origin or a source that a job can read."""

    def for_job(self, known: Sequence[str], is_older: bool) -> SeekingSource:
        """A source whose parts are the job's shards.

        `known` are the shards that its folder has. `is_older` if a release up to 0.2.0 began it.
        """


class OpenPart:
    """`next()` gives an entry, the part's error, or None at the end.

    `marks` are those that some samples had when a state was saved, by number.
    """

    def __init__(
        self, source: SeekingSource, request: PartRequest, salt: int, marks: dict[int, int]
    ) -> None:
        self.number, self.url, self.salt = request.part, str(source.urls[request.part]), salt
        self.places: dict[int, int] = {}  # see `ShardSlice.wanted`
        self._cleanup = contextlib.ExitStack()
        if marks and (wanted := request.wanted):
            entries = self._unchanged(source, request, wanted, marks)
        else:
            entries = source.entries(request, self._cleanup)
        self._cleanup.callback(entries.close)
        self.next = functools.partial(next, entries, None)

    def close(self) -> None:
        self._cleanup.close()

    def _unchanged(
        self, source: SeekingSource, request: PartRequest, wanted: Wanted, marks: dict[int, int]
    ) -> Entries:
        """Also reads the marked samples that are not wanted, only to compare them."""
        unwanted: set[int] = set()

        def wanted_or_marked(number: int, before: int) -> bool:
            if number in marks and not wanted(number, before):
                unwanted.add(number)
            return number in marks or wanted(number, before)

        def checked(entries: Entries) -> Entries:
            unseen = dict(marks)
            with contextlib.closing(entries):
                for entry in entries:
                    if not isinstance(entry, Entry):
                        if unseen == marks and isinstance(entry.__cause__, MalformedData):
                            raise self._changed(entry.reason)
                        unseen.clear()
                    elif entry.number in unseen:
                        mark = unseen.pop(entry.number)
                        if not entry.problem and mark != mark_of(entry.key, entry.size):
                            raise self._changed(f"another sample, {entry.key!r}, is where one was")
                        if entry.number in unwanted:
                            continue
                    yield entry
            if unseen:
                raise self._changed("it has fewer samples")

        return checked(source.entries(request._replace(wanted=wanted_or_marked), self._cleanup))

    def _changed(self, how: str) -> StateError:
        return StateError(
            f"{mask(self.url)} has changed since the state was saved, so a resume would lose or "
            f"repeat samples: {how}"
        )


def check_count(url: str, stated: int | None, found: int, remedy: str) -> None:
    if stated is not None and stated != found:
        warnings.warn(
            f"{mask(url)} holds {found} samples but its count says {stated}, so len() is wrong; "
            f"{remedy}",
            RuntimeWarning,
            stacklevel=1,
        )


def mark_of(key: str, size: int) -> int:
    """Tells a sample from another that has taken its place."""
    return zlib.crc32(key.encode("utf-8", "surrogatepass"), size & 0xFFFFFFFF) & 0xFFFF
