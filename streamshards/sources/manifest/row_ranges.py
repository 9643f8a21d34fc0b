"""Manifests as the shards of a job."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...contracts.node import StreamContext
from ...contracts.source import Source
from ...core.errors import BadData
from ..parts.pieces import known_counts

ROWS_A_PART = 2000
_ANY_CONTEXT = StreamContext(rank=0, world_size=1, seed=0, epoch=0)


class RowRanges(Source):
    """The files that the rows name are loaded by the manifest's own stages.

    A manifest that shrinks keeps its ranges, so that the outputs of the last ones are emptied.
    """

    def __init__(self, manifests: Mapping[str, Any], known: Sequence[str]) -> None:
        self._manifests, self._least = manifests, known_counts(list(manifests), known)
        self._repeats = {path: _repeated_rows(each) for path, each in manifests.items()}

    def parts(self) -> list[tuple[str, int]]:
        return [
            (path, number)
            for (path, manifest), least in zip(self._manifests.items(), self._least)
            for number in range(max(1, least, -(-len(manifest.snapshot()) // ROWS_A_PART)))
        ]

    def read(self, part: tuple[str, int], start: int) -> Iterator[dict[str, Any] | Exception]:
        path, number = part
        rows = self._manifests[path].snapshot()
        for index in range(len(rows))[number * ROWS_A_PART :][:ROWS_A_PART][start:]:
            item = rows.item(index, _ANY_CONTEXT, 0)
            if index in self._repeats[path]:
                yield BadData(f"line {item.line}: an earlier row has the key {item.key!r}")
            else:
                yield BadData(getattr(item.error, "reason", "")) if item.error else item.value

    def fingerprint(self, part: tuple[str, int]) -> object:
        return self._manifests[part[0]].snapshot().fingerprint()


def _repeated_rows(manifest: Any) -> set[int]:
    """The rows whose key an earlier row has. `join` could not tell them apart."""
    if manifest.key is None:
        return set()
    rows, seen, repeated = manifest.snapshot(), set[str | None](), set[int]()
    for index in range(len(rows)):
        item = rows.item(index, _ANY_CONTEXT, 0)
        if item.key in seen and not item.error:
            repeated.add(index)
        seen.add(None if item.error else item.key)
    return repeated
