"""Opens Parquet files, local or remote, and reads them in pieces of a bounded size."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ..core.concurrency import CancelScope
from ..core.errors import BadData, describe, import_extra, is_local_fault
from ..core.limits import DEFAULT_LIMITS, Limits
from ..core.urls import local_path
from .opening import Transport
from .remote.read_ahead import PIECE
from .seekable import SeekableFile, is_seekable
from .text import refuse_lfs_pointer

_SHOWN_COLUMNS = 40
# A piece has about the first number of bytes. It has the second if its longest cells all repeat.
_USUAL_PIECE, _LARGEST_PIECE = 2 << 20, 16 << 20
_DICTIONARY_BYTES = 1 << 20  # at which writers stop adding to one
_REPEATING = {"PLAIN_DICTIONARY", "RLE_DICTIONARY", "DELTA_BYTE_ARRAY"}
_BYTES_A_VALUE = 8
_NO_PYTHON_VALUE = (ArithmeticError, LookupError, ValueError, NotImplementedError, RecursionError)


@contextlib.contextmanager
def open_table(url: str, transport: Transport, scope: CancelScope | None = None) -> Iterator[Any]:
    """A `ParquetFile`. Whatever goes wrong with it inside the block becomes BadData."""
    arrow, parquet = (import_extra(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    if not is_seekable(url):
        raise BadData("Parquet is read from its end, so it cannot come through a pipe")
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(SeekableFile(url, transport, scope))
        if not file.size:
            raise BadData("it is empty (0 bytes)")
        path = local_path(url)
        try:
            # With a buffer, a column is read a piece at a time, however large its row group is.
            yield parquet.ParquetFile(
                stack.enter_context(arrow.OSFile(path)) if path else file,
                buffer_size=PIECE // 16 if path else PIECE,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            if is_local_fault(error) or isinstance(error, PermissionError):
                raise
            refuse_lfs_pointer(file.read_range(0, min(64, file.size)))
            raise BadData(f"it is no Parquet file, or is cut or damaged ({error})") from None


def batches_of(
    table: Any,
    columns: Sequence[str],
    rows: int,
    groups: Sequence[int] | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Iterator[Any]:
    """Of at most `rows` rows, and of fewer where rows are large once they are unpacked."""
    for group in range(table.num_row_groups) if groups is None else groups:
        if (details := table.metadata.row_group(group)).num_rows:
            most = max(1, min(rows, _rows_that_fit(details, columns, limits)))
            # Arrow's threads would not survive a fork.
            batches = table.iter_batches(most, [group], list(columns), use_threads=False)
            yield from _joined(batches, rows - most)


def _joined(batches: Iterator[Any], enough_rows: int) -> Iterator[Any]:
    """Cells seldom repeat as they might, and small batches are slow to work with."""
    arrow = import_extra("pyarrow", "parquet")
    for first in batches:
        some, rows, size = [first], first.num_rows, first.get_total_buffer_size()
        while rows < enough_rows and 2 * size < _USUAL_PIECE and (more := next(batches, None)):
            some.append(more)
            rows, size = rows + more.num_rows, size + more.get_total_buffer_size()
        if len(some) > 1 and first.num_columns:
            some = arrow.Table.from_batches(some).combine_chunks().to_batches()
        yield from some


def _rows_that_fit(group: Any, columns: Sequence[str], limits: Limits) -> int:
    usual = largest = 1
    prefixes = tuple(f"{name}." for name in columns)
    for chunk in map(group.column, range(group.num_columns)):
        if f"{chunk.path_in_schema}.".startswith(prefixes):
            size = max(chunk.total_uncompressed_size, _BYTES_A_VALUE * chunk.num_values)
            # Below the default, a row is cheap enough to be read and then refused alone.
            if (each := size // group.num_rows) > max(limits.member_bytes, Limits.member_bytes):
                what = f"a cell of {chunk.path_in_schema!r} unpacks to {each:,} bytes or more"
                raise BadData(limits.refusal("member_bytes", what))
            usual += each
            largest = max(largest, _longest_repeated(chunk) * chunk.num_values // group.num_rows)
    return min(_USUAL_PIECE // usual, _LARGEST_PIECE // largest)


def _longest_repeated(chunk: Any) -> int:
    """A cell that is stored once may be in every row, and may be as long as its dictionary."""
    if "BYTE_ARRAY" not in chunk.physical_type or _REPEATING.isdisjoint(chunk.encodings):
        return 0
    packed = chunk.data_page_offset - (chunk.dictionary_page_offset or chunk.data_page_offset)
    whole: int = chunk.total_uncompressed_size
    unpacked: int = packed * whole // max(1, chunk.total_compressed_size)
    return min(whole, max(unpacked, _DICTIONARY_BYTES))


def values_of(column: Any) -> list[Any]:
    """As Python's values. In place of one that has none, such as the year 12000, is a BadData."""
    try:
        return list(column.to_pylist())
    except _NO_PYTHON_VALUE as error:
        reason = describe(error)
    # Without pandas, no class of Python has nanoseconds.
    if (coarser := _in_microseconds(column.type)) != column.type:
        return values_of(column.cast(coarser, safe=False))
    if len(column) == 1:
        return [BadData(f"its {column.type} has no value in Python ({reason})")]
    return values_of(column[: len(column) // 2]) + values_of(column[len(column) // 2 :])


def _in_microseconds(kind: Any) -> Any:
    arrow = import_extra("pyarrow", "parquet")
    if getattr(kind, "unit", None) == "ns":
        if arrow.types.is_timestamp(kind):
            return arrow.timestamp("us", kind.tz)
        return arrow.duration("us") if arrow.types.is_duration(kind) else arrow.time64("us")
    fields = [kind.field(n) for n in range(kind.num_fields)]
    coarser = [field.with_type(_in_microseconds(field.type)) for field in fields]
    if coarser == fields:
        return kind
    if arrow.types.is_map(kind):
        return arrow.map_(*coarser[0].type)
    return arrow.struct(coarser) if arrow.types.is_struct(kind) else arrow.large_list(coarser[0])


def check_columns(wanted: Sequence[str], names: Sequence[str]) -> None:
    for name in wanted:
        if name not in names:
            shown = ", ".join(map(repr, names[:_SHOWN_COLUMNS]))
            raise BadData(f"it has no column {name!r}, only {shown}")
        if names.count(name) > 1:
            raise BadData(f"it has two columns named {name!r}")
