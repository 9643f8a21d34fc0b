"""The one file that an export ends with, made from the rows of all its shards."""

import codecs
import csv
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

from ...core.errors import import_extra
from ...io.output.locations import Location
from ...io.text import mend_surrogates
from .contents import as_json

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_INTEGERS = {"negative": range(-(1 << 63), 0), "small": range(1 << 63), "large": range(1 << 64)}


def write_lines(parts: Sequence[Location], file: BinaryIO) -> None:
    for part in parts:
        file.write(part.read())


def write_csv(parts: Sequence[Location], file: BinaryIO) -> None:
    names = list(_kinds(parts))
    # With a byte-order mark, without which Excel misreads UTF-8.
    table = csv.writer(codecs.getwriter("utf-8-sig")(file, "replace"))
    table.writerow(map(_cell, names))
    for rows in map(_rows_in, parts):
        table.writerows([_cell(row.get(name)) for name in names] for row in rows)


def write_parquet(parts: Sequence[Location], file: BinaryIO, is_older: bool) -> None:
    """0.2.0 wrote 64-bit hashes as text, and a table that it began keeps its types."""
    arrow, parquet = (import_extra(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    columns = {name: _column(kinds, arrow, is_older) for name, kinds in _kinds(parts).items()}
    schema = arrow.schema([(name, kind) for name, (kind, _) in columns.items()])
    with parquet.ParquetWriter(file, schema) as table:
        for rows in filter(None, map(_rows_in, parts)):
            values = {
                name: [None if row.get(name) is None else convert(row[name]) for row in rows]
                for name, (_, convert) in columns.items()
            }
            table.write_table(arrow.table(values, schema))


def _rows_in(part: Location) -> list[dict[str, Any]]:
    return list(map(json.loads, part.read().splitlines()))


def _kinds(parts: Sequence[Location]) -> dict[str, set[Any]]:
    """The columns in the order in which they come, and the types that each holds."""
    kinds: dict[str, set[Any]] = defaultdict(set, __key__={str})
    for rows in map(_rows_in, parts):
        for row in rows:
            for name, value in row.items():
                kinds[name].update(_kind(value))
    return kinds


def _kind(value: Any) -> Iterator[Any]:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        yield list[str]
    elif type(value) is int:
        yield next((name for name, span in _INTEGERS.items() if value in span), object)
    elif value is not None:
        yield type(value)


def _column(kinds: set[Any], arrow: Any, is_older: bool) -> tuple[Any, Callable[[Any], Any]]:
    """One that is nested, or of several types, holds JSON text."""
    if kinds == {list[str]}:
        return arrow.list_(arrow.string()), lambda texts: list(map(mend_surrogates, texts))
    if kinds == {bool}:
        return arrow.bool_(), bool
    if kinds and kinds <= {"negative", "small", float}:
        return (arrow.float64(), float) if float in kinds else (arrow.int64(), int)
    if kinds and kinds <= {"small", "large"} and not is_older:
        return arrow.uint64(), int
    return arrow.string(), lambda value: mend_surrogates(
        value if kinds == {str} else as_json(value)
    )


def _cell(value: Any) -> Any:
    """A spreadsheet takes an apostrophe in front for a sign that the rest is text."""
    if isinstance(value, str):
        is_formula = value.startswith(_FORMULA_STARTS) or value.lstrip().startswith("=")
        return f"'{value}" if is_formula else value
    return as_json(value) if isinstance(value, list | dict) else value
