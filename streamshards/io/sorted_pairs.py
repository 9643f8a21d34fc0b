"""Large sorted tables of 128-bit entries, in files that all ranks of a machine map and share."""

import bisect
import contextlib
import fcntl
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import StreamShardsError, describe
from .output.atomic import atomic_file

PAIR = np.dtype("<u8,<u8")
_BLOCK = 1 << 19


class SortedPairs:
    def __init__(self, pairs: Any) -> None:
        native: Any = np.require(pairs.view("<u8"), np.uint64, "A")
        words = memoryview(native.view(np.uint8)).cast("Q")
        self._words, self._high, self._low = words, words[::2], words[1::2]

    def __len__(self) -> int:
        return len(self._high)

    def __contains__(self, pair: tuple[int, int]) -> bool:
        first, stop = self._span(pair[0])
        at = bisect.bisect_left(self._low, pair[1], first, stop)
        return at < stop and self._low[at] == pair[1]

    def digest(self) -> str:
        return hashlib.sha256(self._words).hexdigest()[:16]

    def lows_of(self, high: int) -> list[int]:
        return self._low[slice(*self._span(high))].tolist()

    def _span(self, high: int) -> tuple[int, int]:
        first = bisect.bisect_left(self._high, high)
        found = first < len(self._high) and self._high[first] == high
        return first, bisect.bisect_right(self._high, high, first) if found else first


def hash_of(text: str) -> bytes:
    """One entry's bytes."""
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).digest()


def blocks_of(array: Any) -> Iterator[Any]:
    return (array[start : start + _BLOCK] for start in range(0, len(array), _BLOCK))


def is_sorted(pairs: Any) -> bool:
    for start in range(0, len(pairs), _BLOCK):
        high, low = pairs[start : start + _BLOCK + 1].view("<u8").reshape(-1, 2).T
        if ((high[1:] < high[:-1]) | ((high[1:] == high[:-1]) & (low[1:] < low[:-1]))).any():
            return False
    return True


def write_sorted(blocks: Iterable[Any], file: Any) -> None:
    """Sorts within the file, so that the table need not fit in memory."""
    for block in blocks:
        file.write(block.astype(">u8,>u8").tobytes())  # whose bytes sort as its numbers do
    file.flush()
    if file.tell():
        entries = np.memmap(file.name, "S16", "r+")
        entries.sort()
        entries.view("u8").byteswap(inplace=True)
        entries.flush()


def mapped(path: Path, dtype: Any = PAIR) -> Any:
    return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)


def cached_file(kind: str, subject: str, version: str, write: Callable[[Any], None]) -> Path:
    """Made by one process while the others wait. It replaces the subject's other versions."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(home, "streamshards", kind, hash_of(subject).hex())
    if (path := folder / hash_of(version).hex()).exists():
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            with contextlib.suppress(OSError):  # with no locks, each rank does the same work
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                with atomic_file(path) as file:
                    write(file)
                for other in set(folder.glob("?" * len(path.name))) - {path}:
                    other.unlink(missing_ok=True)
    except OSError as error:
        raise StreamShardsError(
            f"cannot write to {folder.parent}: {describe(error)}; see XDG_CACHE_HOME"
        ) from error
    return path
