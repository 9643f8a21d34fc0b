"""Keeps what was parsed for as long as its shard is being read."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

_KEPT_BYTES = 64 << 20
_PATIENCE, _PATIENCE_AT_FIRST = 32, 1024


class OpenFiles:
    """A stage is not told which shards are open, so it goes by use.

    Past 64 MiB, a file is dropped once many others were parsed since it was last used: more than
    ever came between two uses of a file in one pass.
    """

    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._last_use: dict[Hashable, tuple[int, int]] = {}
        self._bytes = self._uses = self._parses = self._longest_gap = 0

    def get(self, key: Hashable, size: int, parse: Callable[[], Any], salt: int) -> Any:
        """`salt` tells one pass from another."""
        self._uses += 1
        last_salt, parses = self._last_use.get(key, (None, 0))
        if last_salt == salt:
            self._longest_gap = max(self._longest_gap, self._parses - parses)
        if key not in self._kept:
            self._drop_idle()
            self._kept[key] = parse(), size
            self._parses += 1
            self._bytes += size
        self._kept.move_to_end(key)
        self._last_use[key] = salt, self._parses
        return self._kept[key][0]

    def _drop_idle(self) -> None:
        # While most uses are first ones, the first round of the open shards may not be over.
        least = _PATIENCE if self._uses > 2 * self._parses else _PATIENCE_AT_FIRST
        while self._bytes > _KEPT_BYTES:
            oldest = next(iter(self._kept))
            if self._parses - self._last_use[oldest][1] < max(least, 4 * self._longest_gap):
                return
            self._bytes -= self._kept.pop(oldest)[1]
