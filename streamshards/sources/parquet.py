"""Parquet files as a source: each row is a sample."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..contracts.node import unknown_length
from ..core.concurrency import CancelScope
from ..core.digests import digest_of
from ..core.errors import BadData, broken_shard, describe, is_local_fault, local_fault
from ..core.limits import Limits
from ..core.masking import mask, without_credentials
from ..core.urls import ShardUrl
from ..io.opening import Transport
from ..io.tables import batches_of, check_columns, open_table
from .parts.seeking import Entries, Entry, PartRequest, SeekingSource

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 1024, 2 << 20


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ParquetFiles(SeekingSource):
    urls: list[ShardUrl]
    columns: tuple[str, ...] | None
    key: str | None
    transport: Transport
    limits: Limits
    _counts: dict[int, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        more = f", ... {len(self.urls):,} in all" if len(self.urls) > 1 else ""
        return f"parquet({mask(self.urls[0])!r}{more})"

    def entries(self, request: PartRequest, cleanup: contextlib.ExitStack) -> Entries:
        url = str(self.urls[request.part])
        try:
            with open_table(url, self.transport, request.scope) as table:
                yield from self._rows(table, url, request)
        except (BadData, OSError, MemoryError) as error:
            if is_local_fault(error):
                raise local_fault(url, None, "read", describe(error)) from error
            yield broken_shard(url, describe(error))

    def count_at(self, part: int) -> int:
        if part not in self._counts:
            try:
                with open_table(self.urls[part], self.transport, CancelScope()) as table:
                    self._counts[part] = table.metadata.num_rows
            except (BadData, OSError) as error:
                raise unknown_length(mask(f"{self.urls[part]}: {describe(error)}")) from None
        return self._counts[part]

    def identity(self) -> dict[str, Any]:
        return {"shard list": self._listing}

    def pairing(self) -> str:
        return "parquet"

    def namesakes_before(self, part: int) -> int:
        return part  # files in different folders often have one name, and the same row numbers

    @functools.cached_property
    def _listing(self) -> str:
        return digest_of([without_credentials("\n".join(self.urls))])

    def _rows(self, table: Any, url: str, request: PartRequest) -> Iterator[Entry]:
        names = table.schema_arrow.names
        key = self.key or next((name for name in ("__key__", "key") if name in names), None)
        columns = list(dict.fromkeys([*(self.columns or names), *filter(None, [key])]))
        check_columns(columns, names)
        files = [name for name in columns if _holds_files(table.schema_arrow.field(name).type)]
        start, wanted, first = request.cursor[1], request.wanted, 0
        for group in range(table.num_row_groups):
            details = table.metadata.row_group(group)
            number, first = first, first + details.num_rows
            if first <= start or not details.num_rows:
                continue
            size = _BYTES_AT_ONCE * details.num_rows // max(1, details.total_byte_size)
            for batch in batches_of(table, columns, max(1, min(size, _ROWS_AT_ONCE)), [group]):
                request.scope.check()
                numbers = range(number, number := number + batch.num_rows)
                kept = [n for n in numbers if n >= start and (not wanted or wanted(n, n))]
                if kept and len(kept) < len(numbers):
                    batch = batch.take([n - numbers[0] for n in kept])
                for n, row in zip(kept, batch.to_pylist() if kept else ()):
                    yield _entry(n, row, url, key, files)


def _holds_files(kind: Any) -> bool:
    """As Hugging Face datasets stores images and sounds: `bytes` and `path`, or a list of such."""
    kind = getattr(kind, "value_type", kind)
    return {kind.field(n).name for n in range(kind.num_fields)} == {"bytes", "path"}


def _entry(number: int, row: dict[str, Any], url: str, key: str | None, files: list[str]) -> Entry:
    entry = Entry(number, str(row[key] if key else number), None)
    entry.cursor = 0, number, 0
    try:
        if key and not isinstance(row[key], str | int):
            entry.key = str(number)
            raise BadData(f"row {number} has no text or whole number in {key!r}, its key")
        row.update({name: _content(name, row[name]) for name in files})
    except BadData as error:
        entry.problem = str(error)
    else:
        entry.sample = row | {"__key__": entry.key, "__url__": url}
        entry.size = sum(len(each) for each in row.values() if isinstance(each, bytes | str))
    return entry


def _content(name: str, file: Any) -> Any:
    if isinstance(file, list):
        return [_content(name, each) for each in file]
    if file and file["bytes"] is None and file["path"]:
        raise BadData(f"{name!r} has only the path {file['path']!r}, and not the file's bytes")
    return file and file["bytes"]
