"""One sample for each row of JSON or JSON Lines files."""

import bisect
import glob
import itertools
import os
import threading
from typing import Any

from ...core.errors import BadData, ConfigError, bad_sample
from ...core.item import Item
from ...core.limits import Limits
from ...core.masking import mask
from ...core.node import Node, StreamContext
from ...core.operation import Operation
from ...core.recipe import Origin, Reading
from ...core.seeds import repeats_among, stable_hash
from ...io.listing import Spec, expand, natural_order
from ...io.text import parse_json
from ..indexed import IndexedNode
from .files import DeferFiles, LoadFiles
from .rows import Rows


def find_manifests(spec: Spec, limits: Limits) -> list[str]:
    paths = []
    for entry in [spec] if isinstance(spec, str | os.PathLike) else spec:
        for pattern in map(os.path.expanduser, expand(entry, limits)):
            found = [pattern] if os.path.lexists(pattern) else glob.glob(pattern, recursive=True)
            if not found or not all(map(os.path.isfile, found)):
                raise ConfigError(f"a manifest must be a local file, and {mask(pattern)!r} is none")
            paths += sorted(found, key=natural_order)
    if not paths:
        raise ConfigError("no manifest is named")
    return paths


class Manifest(Origin):
    def __init__(
        self,
        paths: list[str],
        key: str | None,
        files: tuple[str, ...],
        root: str | None,
        allow_outside: bool,
        limits: Limits,
    ) -> None:
        self.paths, self.key, self.files, self.limits = paths, key, files, limits
        self.root, self.allow_outside = root, allow_outside
        self._repeats = repeats_among(paths)
        self._rows: list[Rows] = []
        self._starts: list[int] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Manifest, (
            self.paths,
            self.key,
            self.files,
            self.root,
            self.allow_outside,
            self.limits,
        )

    def __repr__(self) -> str:
        more = f", ... {len(self.paths):,} in all" if len(self.paths) > 1 else ""
        return f"manifest({self.paths[0]!r}{more})"

    def node(self, reading: Reading) -> Node:
        return IndexedNode(self, bool(reading.buffer), presplit=False)

    def with_own_stages(self, stages: list[Operation]) -> list[Operation]:
        if not self.files:
            return stages
        first = list(itertools.takewhile(lambda each: each.name in ("filter", "shuffle"), stages))
        defer = DeferFiles(self.files, self.root, self.allow_outside, self.limits)
        return [defer, *first, LoadFiles(self.files), *stages[len(first) :]]

    def size_on_all_ranks(self) -> str:
        return f"{len(self)} rows"

    def __len__(self) -> int:
        """Indexes the files, again if one was rewritten. Each pass starts with this."""
        with self._lock:
            if not self._rows or any(rows.is_stale() for rows in self._rows):
                self._rows = [Rows(path, self.limits) for path in self.paths]
                self._starts = [0, *itertools.accumulate(rows.count for rows in self._rows)]
            return self._starts[-1]

    def item(self, index: int, context: StreamContext, epoch: int) -> Item:
        file = bisect.bisect(self._starts, index) - 1
        number = index - self._starts[file]
        data, line = self._rows[file].read(number)
        item = Item(None, self.paths[file], str(number), self._repeats.get(file, 0), None)
        try:
            row = parse_json(data, self.limits)
            if not isinstance(row, dict):
                raise BadData(f"a row must be a JSON object, not {type(row).__name__}")
            if self.key is not None:
                if not isinstance(row.get(self.key), str | int):
                    raise BadData(f"the row has no text or whole number in {self.key!r}, its key")
                item.key = str(row[self.key])
        except BadData as error:
            return item.fail(bad_sample(item.url, item.key, "read", f"line {line}: {error}"))
        item.value = {**row, "__key__": item.key, "__url__": item.url}
        item.line = line
        return item

    def fingerprint(self) -> str:
        return f"{stable_hash(len(self), *(rows.digest for rows in self._rows)):016x}"
