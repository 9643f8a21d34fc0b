"""Opens Parquet files, local or remote."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ..core.concurrency import CancelScope
from ..core.errors import BadData, import_extra, is_local_fault
from ..core.urls import local_path
from .opening import Transport
from .remote.read_ahead import PIECE
from .seekable import SeekableFile, is_seekable
from .text import refuse_lfs_pointer

_SHOWN_COLUMNS = 40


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
    table: Any, columns: Sequence[str], rows: int, groups: list[int] | None = None
) -> Iterator[Any]:
    # Arrow's threads would not survive a fork.
    yield from table.iter_batches(rows, groups, list(columns), use_threads=False)


def check_columns(wanted: Sequence[str], names: Sequence[str]) -> None:
    for name in wanted:
        if name not in names:
            shown = ", ".join(map(repr, names[:_SHOWN_COLUMNS]))
            raise BadData(f"it has no column {name!r}, only {shown}")
        if names.count(name) > 1:
            raise BadData(f"it has two columns named {name!r}")
