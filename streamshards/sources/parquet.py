"""Parquet files as a source: each row is a sample."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..contracts.node import unknown_length
from ..core.concurrency import CancelScope
from ..core.digests import digest_of
from ..core.errors import BadData, broken_shard, describe, is_local_fault, local_fault
from ..core.limits import Limits
from ..core.masking import mask, without_credentials
from ..core.urls import ShardUrl
from ..io.opening import Transport
from ..io.tables import batches_of, check_columns, open_table, values_of
from .hive_folders import FolderColumns
from .parts.seeking import Entries, Entry, PartRequest, SeekingSource

_ROWS_AT_ONCE = 1024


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
                yield from self._rows(table, request)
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

    def arguments(self) -> dict[str, Any]:
        given = {"kind": "parquet", "key": self.key, "columns": sorted(self.columns or ())}
        return {name: value for name, value in given.items() if value}

    def namesakes_before(self, part: int) -> int:
        return part  # files in different folders often have one name, and the same row numbers

    @functools.cached_property
    def _listing(self) -> str:
        return digest_of([without_credentials("\n".join(self.urls))])

    @functools.cached_property
    def _folders(self) -> FolderColumns:
        return FolderColumns(self.urls)

    def _rows(self, table: Any, request: PartRequest) -> Iterator[Entry]:
        url, schema = self.urls[request.part], table.schema_arrow
        names = schema.names
        key = self.key or next((name for name in ("__key__", "key") if name in names), None)
        of_folders = {k: v for k, v in self._folders.of(url).items() if k not in names}
        names += of_folders
        asked = list(dict.fromkeys([*(self.columns or names), *filter(None, [key])]))
        check_columns(asked, names)
        columns = [name for name in asked if name not in of_folders]
        maker = _EntryMaker(
            str(url),
            key,
            [name for name in columns if _holds_files(schema.field(name).type)],
            {name: value for name, value in of_folders.items() if name in asked},
            self.limits,
        )
        start, wanted, first = request.cursor[1], request.wanted, 0
        for group in range(table.num_row_groups):
            number, first = first, first + table.metadata.row_group(group).num_rows
            if first <= start:
                continue
            for batch in batches_of(table, columns, _ROWS_AT_ONCE, [group], self.limits):
                request.scope.check()
                numbers = range(number, number := number + batch.num_rows)
                kept = [n for n in numbers if n >= start and (not wanted or wanted(n, n))]
                if kept and len(kept) < len(numbers) and columns:
                    batch = batch.take([n - numbers[0] for n in kept])
                yield from maker.entries(kept, batch) if kept else ()


class _EntryMaker(NamedTuple):
    """For the rows of one file. `files` are the columns that `_holds_files`."""

    url: str
    key: str | None
    files: list[str]
    of_folders: dict[str, Any]
    limits: Limits

    def entries(self, numbers: list[int], batch: Any) -> Iterator[Entry]:
        names, cells = batch.schema.names, list(map(values_of, batch.columns))
        # Looking at each cell takes longer than reading it, so the whole piece is asked first.
        is_small = batch.get_total_buffer_size() <= min(
            self.limits.member_bytes, self.limits.sample_bytes
        )
        is_sound = is_small and not any(BadData in map(type, column) for column in cells)
        for number, *row in zip(numbers, *cells):
            yield self._entry(number, dict(zip(names, row)), is_sound)

    def _entry(self, number: int, row: dict[str, Any], is_sound: bool) -> Entry:
        key = row.get(self.key, self.of_folders.get(self.key)) if self.key else number
        has_key = isinstance(key, str | int)
        entry = Entry(number, str(key if has_key else number), None)
        entry.cursor, entry.of_url = (0, number, 0), self.of_folders
        try:
            for name in self.files:
                row[name] = _content(name, row[name])
            if not is_sound:
                self._check(row)
            if not has_key:
                raise BadData(f"has no text or whole number in {self.key!r}, its key")
        except BadData as error:
            entry.problem = f"row {number} {error}"
        else:
            # A state has this size of some rows, so it leaves out lists and the folders' columns.
            entry.size = sum(len(each) for each in row.values() if type(each) in (bytes, str))
            entry.sample = row | self.of_folders | {"__key__": entry.key, "__url__": self.url}
        return entry

    def _check(self, row: dict[str, Any]) -> None:
        total = largest = 0
        for name, cell in row.items():
            if isinstance(cell, BadData):
                raise BadData(f"cannot be read in the column {name!r}: {cell}")
            if (size := _size_of(cell)) > self.limits.member_bytes:
                what = f"has {size:,} bytes in the column {name!r}"
                raise BadData(self.limits.refusal("member_bytes", what))
            total, largest = total + size, max(size, largest)
        if (rest := total - largest) > self.limits.sample_bytes:
            what = f"has {rest:,} bytes beside its largest cell"
            raise BadData(self.limits.refusal("sample_bytes", what))


def _size_of(cell: Any) -> int:
    if isinstance(cell, dict | list | tuple):
        return sum(map(_size_of, cell.values() if isinstance(cell, dict) else cell))
    return len(cell) if isinstance(cell, bytes | str) else 1


def _holds_files(kind: Any) -> bool:
    """As Hugging Face datasets stores images and sounds: `bytes` and `path`, or a list of such."""
    kind = getattr(kind, "value_type", kind)
    return {kind.field(n).name for n in range(kind.num_fields)} == {"bytes", "path"}


def _content(name: str, file: Any) -> Any:
    if isinstance(file, BadData):
        return file
    if isinstance(file, list):
        return [_content(name, each) for each in file]
    if file and file["bytes"] is None and file["path"]:
        raise BadData(f"has only the path {file['path']!r} in {name!r}, and not the file's bytes")
    return file and file["bytes"]
