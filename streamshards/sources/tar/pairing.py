"""Groups the members of a tar into samples, in whatever order they come.

A *run* is a stretch of neighbouring members with one key. A sample's *number* is that of its
first run, which does not depend on where reading started. A cursor is an offset before which no
sample is left open.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, NamedTuple

from ...core.members import Need
from ..parts.seeking import Cursor, Entry, Wanted
from .names import split_name
from .reader import TarReader

_RUNS_TO_JUDGE = 8


class Pairing:
    """Iterates the wanted samples of one shard, bad ones too."""

    def __init__(
        self,
        tar: TarReader,
        url: str,
        *,
        cursor: Cursor,
        wanted: Wanted | None,
        needs: tuple[Need, ...],
        last_dot: bool,
        last_runs: Mapping[str, int],
        waiting_bytes: int,
    ) -> None:
        self._tar, self._url, self._cursor, self._wanted = tar, url, cursor, wanted
        self._needs, self._last_dot, self._last_runs = needs, last_dot, last_runs
        self._waiting = _WaitingRoom(waiting_bytes)
        self.closed_keys: set[str] = set()

    def __iter__(self) -> Iterator[Entry]:
        try:
            yield from self._pair()
        finally:
            self._waiting.close()

    def _pair(self) -> Iterator[Entry]:
        tar, last_dot, last_runs = self._tar, self._last_dot, self._last_runs
        waiting, closed, cursor = self._waiting, self.closed_keys, self._cursor
        all_met = (1 << len(self._needs)) - 1
        meets: dict[str, int] = {}
        run, gaps = cursor[1] - 1, cursor[2]
        entry: Entry | None = None
        for name, offset, payload, problem in tar:
            parts = split_name(name, last_dot)
            if parts is None:
                continue
            key, field = parts
            if entry is None or key != entry.key:
                if entry is None:
                    pass
                elif last_runs.get(entry.key, 0) > run if last_runs else entry.met != all_met:
                    waiting.add(entry)
                else:
                    closed.add(entry.key)
                    if entry.sample is not None:
                        entry.cursor = cursor
                        yield waiting.load(entry) if waiting.spilled else entry
                run += 1
                entry = waiting.take(key) if waiting.entries else None
                if entry is None:
                    if not waiting.entries and not tar.compressed:
                        cursor = (offset, run, gaps)
                    entry = self._start(run, gaps, key, name, all_met)
                else:
                    gaps += 1
            if all_met:
                if field not in meets:
                    needs = enumerate(self._needs)
                    meets[field] = sum(need.is_met_by(field) << bit for bit, need in needs)
                entry.met |= meets[field]
            sample = entry.sample
            if sample is None or entry.problem:
                continue
            if problem:
                entry.problem = f"the member {name!r} cannot be read: {problem}"
            elif field in sample:
                entry.problem = f"the member {name!r} comes twice"
            else:
                sample[field] = payload = tar.payload() if payload is None else payload
                entry.size += len(payload)
        # The last sample is as complete as those before it, and keeps its place among them.
        rest = [*waiting.entries.values(), *([entry] if entry else [])]
        for entry in sorted(
            rest, key=lambda entry: (entry.met != all_met and not last_runs, entry.number)
        ):
            closed.add(entry.key)
            if entry.sample is not None:
                entry.cursor = cursor
                entry.problem = entry.problem or self._unmet(entry)
                yield waiting.load(entry)

    def _start(self, run: int, gaps: int, key: str, name: str, all_met: int) -> Entry:
        wanted = self._wanted is None or self._wanted(run, run - gaps)
        entry = Entry(run, key, {"__key__": key, "__url__": self._url} if wanted else None)
        if key in self.closed_keys:
            entry.met = all_met
            entry.problem = (
                f"the member {name!r} comes after its sample was closed: it is a duplicate, or "
                "the shard is unsorted and ss.shards needs every field named, as in "
                'require=["jpg", "json", "txt"]'
            )
        return entry

    def _unmet(self, entry: Entry) -> str | None:
        """Only needs stated by hand are judged here; a stage words its own complaint."""
        for bit, need in enumerate(self._needs):
            if need.by_hand and not entry.met >> bit & 1:
                return f"it has no {' or '.join(need.fields)} member, which require= asks for"
        return None


def find_last_runs(tar: TarReader, last_dot: bool) -> dict[str, int]:
    """The last run of each key, from the headers. Empty if it starts sorted, or is compressed."""
    last_runs: dict[str, int] = {}
    run, members, previous = -1, 0, None
    for name, _, _, _ in tar:
        if tar.compressed:
            return {}
        if parts := split_name(name, last_dot):
            if parts[0] != previous:
                run, previous = run + 1, parts[0]
                if run == len(last_runs) == _RUNS_TO_JUDGE and members >= 1.5 * run:
                    return {}
                last_runs[previous] = run
            members += 1
    return last_runs


class _Spilled(NamedTuple):
    offset: int
    size: int


class _WaitingRoom:
    """Incomplete samples. Past `room` bytes their members wait in a temporary file."""

    def __init__(self, room: int) -> None:
        self.entries: dict[str, Entry] = {}
        self.spilled: IO[bytes] | None = None
        self._room = room

    def add(self, entry: Entry) -> None:
        self.entries[entry.key] = entry
        if entry.sample is not None and entry.size > self._room:
            self.spilled = self.spilled or tempfile.TemporaryFile()  # noqa: SIM115
            for field, payload in entry.sample.items():
                if isinstance(payload, bytes):
                    entry.sample[field] = _Spilled(self.spilled.seek(0, os.SEEK_END), len(payload))
                    self.spilled.write(payload)
            entry.size = 0
        self._room -= entry.size

    def take(self, key: str) -> Entry | None:
        entry = self.entries.pop(key, None)
        self._room += entry.size if entry else 0
        return entry

    def load(self, entry: Entry) -> Entry:
        self.entries.pop(entry.key, None)
        if self.spilled and entry.sample:
            for field, place in entry.sample.items():
                if isinstance(place, _Spilled):
                    self.spilled.seek(place.offset)
                    entry.sample[field] = self.spilled.read(place.size)
                    entry.size += place.size
        return entry

    def close(self) -> None:
        if self.spilled:
            self.spilled.close()
