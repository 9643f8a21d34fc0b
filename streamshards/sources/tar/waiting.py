"""Samples that wait for more of their members."""

import os
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from ...io.scratch import discard, scratch_faults, scratch_file
from ..parts.seeking import Entry


class _Spilled(NamedTuple):
    offset: int
    size: int


def sizes_of(sample: dict[str, Any]) -> Iterator[int]:
    for payload in sample.values():
        if isinstance(payload, bytes | _Spilled):
            yield len(payload) if isinstance(payload, bytes) else payload.size


class WaitingRoom:
    """Past `room` bytes, members wait in a temporary file."""

    def __init__(self, room: int, url: str) -> None:
        self.entries: dict[str, Entry] = {}
        self.spilled: IO[bytes] | None = None
        self._room, self._url = room, url
        self._in_memory: dict[str, int] = {}

    def add(self, entry: Entry) -> None:
        self.entries[entry.key] = entry
        if entry.sample is None or entry.size <= self._room:
            self._in_memory[entry.key] = entry.size
            self._room -= entry.size
            return
        self.spilled = self.spilled or scratch_file(self._url)
        with scratch_faults(self._url):
            for field, payload in entry.sample.items():
                if isinstance(payload, bytes):
                    entry.sample[field] = _Spilled(self.spilled.seek(0, os.SEEK_END), len(payload))
                    self.spilled.write(payload)

    def take(self, key: str) -> Entry | None:
        self._room += self._in_memory.pop(key, 0)
        return self.entries.pop(key, None)

    def load(self, entry: Entry) -> Entry:
        self.entries.pop(entry.key, None)
        if self.spilled and entry.sample:
            with scratch_faults(self._url):
                for field, place in entry.sample.items():
                    if isinstance(place, _Spilled):
                        self.spilled.seek(place.offset)
                        entry.sample[field] = self.spilled.read(place.size)
        return entry

    def close(self) -> None:
        if self.spilled:
            discard(self.spilled)
