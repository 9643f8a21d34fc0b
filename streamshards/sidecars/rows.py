"""A shard's rows, `{key: {column: value}}`, as JSON or as a Parquet table."""

import contextlib
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..core.errors import BadData, ConfigError, import_extra
from ..core.limits import Limits
from ..core.members import find_field
from ..io.output.atomic import json_bytes
from ..io.tables import check_columns, values_of
from ..io.text import decode_text, parse_json, refuse_repeated_keys, refuse_repeats

Rows: TypeAlias = dict[str, dict[str, Any]]
FORMATS = ("json", "parquet")
SIDE_FORMATS = ("json", "jsonl", "parquet")  # which `join` reads
KEY = "__key__"
FLAGS = "_flags"  # ends the name of a column of flags
# In a table's metadata: the columns in which null means absent, and those that hold JSON text.
_NOTE = b"streamshards"


class Selection(NamedTuple):
    """The column of the keys, and the columns to keep. A column's flags go with it."""

    on: str | None = None
    columns: tuple[str, ...] | None = None
    arrays: bool = False

    def key_among(self, names: Sequence[str]) -> str:
        found = find_field(dict.fromkeys(names), self.on or f"{KEY};key")
        if found is None:
            wanted = repr(self.on) if self.on else f"{KEY} or key"
            raise BadData(f"it has no column {wanted}, only {list(names)[:40]}; on= names another")
        return found

    def kept_among(self, names: Sequence[str]) -> list[str]:
        if self.columns is None:
            return list(names)
        check_columns([name for name in self.columns if not name.endswith(FLAGS)], names)
        return [name for name in names if {name, name.removesuffix(FLAGS)} & {*self.columns}]


EVERYTHING = Selection()


def dump_rows(rows: Rows, format: str, types: Mapping[str, Any]) -> bytes:
    """`types` has the columns of every table, each with its type in Arrow, or `dict` for JSON."""
    return json_bytes(rows) if format == "json" else _dump_table(rows, types)


def load_rows(
    data: bytes, format: str, limits: Limits, selection: Selection = EVERYTHING
) -> dict[Any, Any]:
    """Raises BadData if it is damaged. Keys that a table has as numbers stay numbers."""
    if format == "parquet":
        return _load_table(data, selection)
    if format == "jsonl":
        content: Any = list(_lines(data, limits))
    elif isinstance(content := parse_json(data, limits), dict):
        refuse_repeated_keys(data)
    if isinstance(content, list) and all(isinstance(row, dict) for row in content):
        keys = [row.pop(selection.key_among(list(row))) for row in content]
        content = _by_key(keys, content)
    if not isinstance(content, dict):
        raise BadData("it is not a JSON object")
    if selection.columns is not None and content:
        rows = {key: row for key, row in content.items() if isinstance(row, dict)}
        kept = selection.kept_among(list({name: 0 for row in rows.values() for name in row}))
        content |= {key: {x: row[x] for x in kept if x in row} for key, row in rows.items()}
    for row in content.values() if selection.arrays else ():
        if isinstance(row, dict):
            row.update({x: _as_array(row[x], None) for x in row if isinstance(row[x], list)})
    return content


def _as_array(value: Any, dtype: Any) -> Any:
    """What is no rectangle of numbers stays as it is. A null among floats was NaN."""
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        array = np.array(value, dtype)
        if value is not None and array.dtype.kind in "biuf":
            return array[()]
    return value


def _lines(data: bytes, limits: Limits) -> Iterator[Any]:
    for number, line in enumerate(decode_text(data).split("\n"), 1):
        try:
            yield from [parse_json(line.encode(errors="replace"), limits)] if line.strip() else ()
        except BadData as error:
            raise BadData(f"line {number}: {error}") from None


def _by_key(keys: list[Any], rows: Iterable[dict[str, Any]]) -> dict[Any, Any]:
    for number, key in enumerate(keys, 1):
        if not isinstance(key, str | int):
            raise BadData(f"the key of row {number} is {key!r:.60}, and no text or whole number")
    refuse_repeats(keys)
    return dict(zip(keys, rows))


def _dump_table(rows: Rows, types: Mapping[str, Any]) -> bytes:
    arrow, parquet = (import_extra(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    names = dict.fromkeys([*types, *(name for row in rows.values() for name in row)])
    columns: dict[str, list[Any]] = {KEY: list(rows)}
    columns |= {name: [row.get(name) for row in rows.values()] for name in names}
    arrays, as_json = {}, []
    for name, values in columns.items():
        kind = arrow.string() if name == KEY else types.get(name)
        array = None if kind is dict else _exact_array(arrow, values, kind)
        if array is None:
            as_json.append(name)
            texts = [
                None if value is None else json.dumps(value, default=_refuse) for value in values
            ]
            array = arrow.array(texts, arrow.string())
        arrays[name] = array
    sparse = [name for name in names if not all(name in row for row in rows.values())]
    note = json.dumps({"sparse": sparse, "json": as_json})
    parquet.write_table(arrow.table(arrays, metadata={_NOTE: note}), out := io.BytesIO())
    return out.getvalue()


def _refuse(data: bytes) -> None:
    raise ConfigError("a column that holds bytes cannot hold values of another type beside them")


def _exact_array(arrow: Any, values: list[Any], kind: Any) -> Any:
    """None if Parquet could not give the values back as they are."""
    try:
        array = arrow.array(values, kind)
    except (arrow.ArrowException, ValueError, TypeError, OverflowError):
        return None
    return array if array.to_pylist() == values and "struct<>" not in str(array.type) else None


def _load_table(data: bytes, selection: Selection) -> dict[Any, Any]:
    arrow, parquet = (import_extra(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        file = parquet.ParquetFile(arrow.BufferReader(data), page_checksum_verification=True)
        key = selection.key_among(names := file.schema_arrow.names)
        check_columns(wanted := list(dict.fromkeys([key, *selection.kept_among(names)])), names)
        table = file.read(wanted, use_threads=False)  # Arrow's threads would not survive a fork
        note = json.loads((table.schema.metadata or {}).get(_NOTE, b"{}"))
        columns = {name: values_of(table[name]) for name in wanted}
        for name, values in columns.items():
            if BadData in (kinds := list(map(type, values))):
                row = kinds.index(BadData)
                raise BadData(f"row {row} cannot be read in the column {name!r}: {values[row]}")
        for name in columns.keys() & note.get("json", ()):
            columns[name] = [None if text is None else json.loads(text) for text in columns[name]]
        for name in columns.keys() - {key} if selection.arrays else ():
            kind = table.schema.field(name).type
            while hasattr(kind, "value_type"):
                kind = kind.value_type
            if arrow.types.is_primitive(kind) and not arrow.types.is_temporal(kind):
                dtype = arrow.array([], kind).to_numpy(zero_copy_only=False).dtype
                columns[name] = [_as_array(value, dtype) for value in columns[name]]
    except (arrow.ArrowException, OSError, ValueError, TypeError) as error:
        raise BadData(f"it is no sound Parquet table ({error})") from None
    keys, sparse = columns.pop(key), set(note.get("sparse", ()))
    rows = (
        {
            name: values[number]
            for name, values in columns.items()
            if values[number] is not None or name not in sparse
        }
        for number in range(len(keys))
    )
    return _by_key(keys, rows)
