"""The bytes behind the links of a plain local tar."""

import contextlib
import functools
import posixpath
from collections import defaultdict

from ...core.errors import BadData
from ...core.limits import Limits
from ...io.streams import LocalStream
from .headers import Link
from .reader import TarReader

_MOST_HOPS = 40


class Links:
    """The headers are read when the first link is met."""

    def __init__(self, path: str, limits: Limits) -> None:
        self._path, self._limits = path, limits

    def follow(self, link: Link, offset: int) -> bytes | str:
        """The target's bytes, or why there are none."""
        for _ in range(_MOST_HOPS):
            places = self._members.get(link.target, [])
            # A hard link means the latest member of that name before it.
            places = [each for each in places if link.is_symbolic or each[0] < offset]
            if not places:
                return f"{link}, since its target {link.target!r} is not in the shard"
            offset, problem = places[-1]
            if not isinstance(problem, Link):
                return problem or self._read(offset)
            link = problem
        return "its links go round in a circle"

    def _read(self, offset: int) -> bytes:
        with contextlib.closing(LocalStream(self._path, offset)) as stream:
            tar = TarReader(stream, self._limits, offset)
            payload = next(iter(tar))[2]
            return tar.payload() if payload is None else payload

    @functools.cached_property
    def _members(self) -> dict[str, list[tuple[int, str | None]]]:
        members = defaultdict(list)
        # Reading meets the same fault, after the samples before it.
        with contextlib.closing(LocalStream(self._path, 0)) as stream, contextlib.suppress(BadData):
            for name, offset, _, problem in TarReader(stream, self._limits):
                members[posixpath.normpath(name)].append((offset, problem))
        return members
