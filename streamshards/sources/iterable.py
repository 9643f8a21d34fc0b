"""An iterable of samples."""

from collections.abc import Iterable, Iterator
from typing import Any


class Iterated:
    def __init__(self, iterable: Iterable[Any], presplit: bool) -> None:
        self.iterable, self.presplit = iterable, presplit
        self.name = f"<{type(iterable).__name__}>"
        self._read = False

    def __repr__(self) -> str:
        return f"samples({self.name})"

    def claim(self) -> bool:
        """False for an iterator that an earlier pass has drawn on."""
        read, self._read = self._read, True
        return not (read and isinstance(self.iterable, Iterator))
