"""One sample for each row of some files."""

import glob
import itertools
import os
import threading
from collections.abc import Sequence
from typing import Any

from ...contracts.address import Address
from ...contracts.item import Item
from ...contracts.node import Chunks, Node, StreamContext
from ...contracts.position import State
from ...contracts.recipe import Origin, Reading, Stage
from ...core.errors import BadData, ConfigError, StateError, bad_sample
from ...core.limits import Limits
from ...core.masking import mask
from ...core.members import find_field
from ...core.seeds import repeats_among, stable_hash
from ...io.listing import Spec, expand, natural_order
from ..indexed import IndexedNode
from ..parts.pieces import Pieces
from .files import DeferFiles, LoadFiles
from .row_ranges import RowRanges
from .rows import Rows
from .scanning import parse_row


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
        self.repeats = repeats_among(paths)
        self._latest: _ManifestVersion | None = None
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
        return _ManifestNode(self, bool(reading.buffer))

    def with_own_stages(self, stages: list[Stage], later: Sequence[Stage] = ()) -> list[Stage]:
        if not self.files:
            return stages
        first = list(itertools.takewhile(lambda each: each.name in ("filter", "shuffle"), stages))
        defer = DeferFiles(self.files, self.root, self.allow_outside, self.limits)
        takes_none = any(each.name == "decode_images" for each in (*stages, *later))
        return [defer, *first, LoadFiles(self.files, takes_none), *stages[len(first) :]]

    def for_job(self, known: Sequence[str], is_older: bool) -> Pieces:
        settings = self.key, self.files, self.root, self.allow_outside, self.limits
        each = {path: Manifest([path], *settings) for path in map(os.path.abspath, self.paths)}
        arguments = {"kind": "manifest", "key": self.key, "files": list(self.files)}
        return Pieces(RowRanges(each, known), arguments)

    def size_on_all_ranks(self) -> str:
        return f"{len(self.snapshot())} rows"

    def snapshot(self) -> "_ManifestVersion":
        """Scans the files, again if one was rewritten or replaced."""
        with self._lock:
            if self._latest is None or self._latest.rows.is_stale():
                self._latest = _ManifestVersion(self)
            return self._latest


class _ManifestVersion:
    """The rows as they were at one time."""

    def __init__(self, manifest: Manifest) -> None:
        self.rows = Rows(manifest.paths, manifest.limits)
        self._paths, self._repeats, self._limits = manifest.paths, manifest.repeats, manifest.limits
        self._key = manifest.key
        self._named = (*manifest.files, *([] if manifest.key is None else [manifest.key]))

    def __len__(self) -> int:
        return self.rows.count

    def item(self, index: int, context: StreamContext, epoch: int) -> Item:
        file, number = self.rows.locate(index)
        data, line, is_fault = self.rows.read(index, file)
        item = Item(None, self._paths[file], str(number), self._repeats.get(file, 0), None)
        try:
            row = parse_row(data, is_fault, self._limits)
            for column in self._named:
                if column not in row and (found := find_field(row, column)):
                    row[column] = row.pop(found)
            if self._key is not None:
                item.key = _key_of(row, self._key)
        except BadData as error:
            return item.fail(bad_sample(item.url, item.key, "read", f"line {line}: {error}"))
        item.value = {**row, "__key__": item.key, "__url__": item.url}
        item.line = line
        return item

    def fingerprint(self) -> str:
        return f"{stable_hash(len(self), *self.rows.digests):016x}"


def _key_of(row: dict[str, Any], column: str) -> str:
    key = row.get(column)
    if isinstance(key, float) and key.is_integer() and abs(key) < 2**53:
        key = int(key)  # pandas writes 7.0 in a column that has gaps
    if not isinstance(key, str | int):
        found = f"it has {str(key)[:40]}" if column in row else f"its columns are {list(row)[:20]}"
        raise BadData(f"the row has no text or whole number in {column!r}, its key; {found}")
    return str(key)


class _ManifestNode(Node):
    """A pass and its states keep to one snapshot, whatever becomes of the files meanwhile."""

    def __init__(self, manifest: Manifest, shuffle: bool) -> None:
        self._manifest, self._shuffle = manifest, shuffle
        self._of_pass: IndexedNode | None = None

    def open(self, context: StreamContext, state: State) -> Chunks:
        node = self._now()
        if not context.filler:
            before, self._of_pass = self._of_pass, node
            if state and before and before.signature() != node.signature():
                raise StateError(f"{self._manifest!r} has changed since this position was reached")
        return node.open(context, state)

    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        return (self._of_pass or self._now()).fetch(context, addresses)

    def length(self, context: StreamContext) -> float:
        return self._now().length(context)

    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        return self._now().rescale(states, context)

    def signature(self) -> Any:
        return (self._of_pass or self._now()).signature()

    def _now(self) -> IndexedNode:
        return IndexedNode(self._manifest.snapshot(), self._shuffle, presplit=False)
