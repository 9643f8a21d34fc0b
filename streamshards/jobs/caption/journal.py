"""The finished batches of an unfinished shard, one JSON line each."""

import json
import os
from pathlib import Path
from typing import Any


class Journal:
    """The first line says whose work it is. A journal of other work counts as empty."""

    def __init__(self, path: Path, owner: dict[str, str]) -> None:
        self.captions: dict[str, str] = {}
        self.refused: dict[str, str] = {}
        self._path, self._head = path, _line(owner)
        self._sound_bytes = 0
        try:
            head, *lines = path.read_bytes().splitlines(keepends=True) or [b""]
        except FileNotFoundError:
            return
        if head == self._head:
            self._sound_bytes = len(head)
            for line in lines:
                if not line.endswith(b"\n") or not self._take(line):
                    break  # the write that a kill or a full disk cut short
                self._sound_bytes += len(line)

    def add(self, captions: dict[str, str], refused: dict[str, str], durable: bool) -> None:
        line = _line({"captions": captions, "refused": refused})
        self._take(line)
        if durable:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.truncate(self._sound_bytes)
                self._sound_bytes += file.write(line if self._sound_bytes else self._head + line)
                file.flush()
                os.fsync(file.fileno())

    def _take(self, line: bytes) -> bool:
        try:
            batch = json.loads(line)
            captions, refused = batch["captions"], batch["refused"]
        except (ValueError, KeyError, TypeError):
            return False
        self.captions.update(captions)
        self.refused.update(refused)
        return True


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"
