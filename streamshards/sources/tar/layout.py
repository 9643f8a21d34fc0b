"""Where the members of a local tar lie, from its headers.

Reading them all costs a second pass, which a large shard that looks sorted is spared.
"""

import contextlib
import functools
import os
import sys
from collections import Counter
from collections.abc import Generator

from ...core.errors import BadData
from ...core.limits import Limits
from ...io.streams import LocalStream
from .headers import is_header
from .names import split_name
from .reader import TarReader

_RUNS_TO_JUDGE = 8
_SMALL_SHARD = 1 << 20
_TAILS = (32 << 10, 1 << 20)


class Layout:
    """That of a stream, of which nothing is known ahead.

    `last_runs` has the last run of each key, for a shard that starts out unsorted. In any other,
    `continues` is worth asking about a run of fewer than `usual_members`.
    """

    def __init__(self) -> None:
        self.last_runs: dict[str, int] = {}
        self.usual_members = 0

    def continues(self, key: str, run: int) -> bool:
        """Whether a later run adds to this sample."""
        return False


class FileLayout(Layout):
    """With `thorough`, all headers are read however the shard looks, and even if compressed."""

    def __init__(
        self, path: str, limits: Limits, *, last_dot: bool, has_require: bool, thorough: bool
    ) -> None:
        super().__init__()
        self._path, self._limits, self._last_dot = path, limits, last_dot
        self.is_plain = True
        # Reading meets the same fault, after the samples before it.
        with contextlib.suppress(BadData):
            self._judge(has_require)
        if thorough:
            self.usual_members = sys.maxsize

    def continues(self, key: str, run: int) -> bool:
        return self._last_additions.get(key, 0) > run

    def _judge(self, has_require: bool) -> None:
        last_runs: dict[str, int] = {}
        sizes, fields = Counter[int](), set[str]()
        with contextlib.closing(self._members()) as members:
            for run, key, field in members:
                if not self.is_plain:
                    return
                if run == _RUNS_TO_JUDGE and run not in sizes:
                    is_sorted = len(last_runs) == run and sizes.total() >= 1.5 * run
                    if is_sorted or has_require:
                        break
                last_runs[key] = run
                sizes[run] += 1
                fields.add(field)
            else:
                if not has_require:
                    self.last_runs = last_runs
                    return
        looks_sorted = os.path.getsize(self._path) > _SMALL_SHARD and self._last_field() in fields
        self.usual_members = max(sizes.values()) if looks_sorted else sys.maxsize

    def _last_field(self) -> str | None:
        """Members that were appended to a sorted shard have a field of their own."""
        with open(self._path, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            for length in _TAILS:
                file.seek(max(0, size - length) & -512)
                tail = file.read()
                at = len(tail)
                while (at := tail.rfind(b"ustar", 0, at)) >= 0:
                    if at % 512 == 257 and is_header(header := tail[at - 257 : at + 255]):
                        name = os.fsdecode(header[:100].partition(b"\0")[0])
                        if parts := split_name(name, self._last_dot):
                            return parts[1]
        return None

    @functools.cached_property
    def _last_additions(self) -> dict[str, int]:
        """A duplicate adds nothing, and must not spoil the sample that came first."""
        last: dict[str, int] = {}
        seen: set[tuple[str, str]] = set()
        with contextlib.suppress(BadData):
            for run, key, field in self._members():
                if (key, field) not in seen:
                    seen.add((key, field))
                    last[key] = run
        return last

    def _members(self) -> Generator[tuple[int, str, str], None, None]:
        """The run, key and field of each. Metadata has runs too, as in `Pairing`."""
        run, previous = -1, None
        with contextlib.closing(LocalStream(self._path, 0)) as stream:
            tar = TarReader(stream, self._limits)
            for name, _, _, _ in tar:
                self.is_plain = not tar.compressed
                if parts := split_name(f"./{name}", self._last_dot):
                    run, previous = run + (parts[0] != previous), parts[0]
                    yield run, *parts
