"""A shard's rows, `{key: {column: value}}`, as JSON or as a Parquet table."""

import io
import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from ...core.errors import BadData, import_extra
from ...core.limits import Limits
from ...io.atomic import json_bytes
from ...io.text import parse_json

Rows: TypeAlias = dict[str, dict[str, Any]]
FORMATS = ("json", "parquet")
KEY = "__key__"
# In a table's metadata: the columns in which null means absent, and those that hold JSON text.
_NOTE = b"streamshards"


def dump_rows(rows: Rows, format: str, types: Mapping[str, Any]) -> bytes:
    """`types` names columns that every table has, so that the tables of a folder fit together."""
    return json_bytes(rows) if format == "json" else _dump_table(rows, types)


def load_rows(data: bytes, format: str, limits: Limits) -> dict[str, Any]:
    """Raises BadData if it is damaged."""
    if format == "parquet":
        return _load_table(data)
    if not isinstance(rows := parse_json(data, limits), dict):
        raise BadData("it is not a JSON object")
    return rows


def _dump_table(rows: Rows, types: Mapping[str, Any]) -> bytes:
    arrow, parquet = (import_extra(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    kinds: dict[Any, Any] = {str: arrow.string(), int: arrow.int64(), float: arrow.float64()}
    kinds |= {bool: arrow.bool_(), list[str]: arrow.list_(arrow.string())}
    names = dict.fromkeys([*types, *(name for row in rows.values() for name in row)])
    columns: dict[str, list[Any]] = {KEY: list(rows)}
    columns |= {name: [row.get(name) for row in rows.values()] for name in names}
    arrays, as_json = {}, []
    for name, values in columns.items():
        kind = str if name == KEY else types.get(name)
        array = None if kind is dict else _exact_array(arrow, values, kinds.get(kind))
        if array is None:
            as_json.append(name)
            texts = [None if value is None else json.dumps(value) for value in values]
            array = arrow.array(texts, arrow.string())
        arrays[name] = array
    sparse = [name for name in names if not all(name in row for row in rows.values())]
    note = json.dumps({"sparse": sparse, "json": as_json})
    parquet.write_table(arrow.table(arrays, metadata={_NOTE: note}), out := io.BytesIO())
    return out.getvalue()


def _exact_array(arrow: Any, values: list[Any], kind: Any) -> Any:
    """None if Parquet could not give the values back as they are."""
    try:
        array = arrow.array(values, kind)
    except (arrow.ArrowException, ValueError, TypeError, OverflowError):
        return None
    return array if array.to_pylist() == values and "struct<>" not in str(array.type) else None


def _load_table(data: bytes) -> Rows:
    arrow, parquet = (import_extra(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        # Arrow's threads would not survive a fork.
        table = parquet.ParquetFile(arrow.BufferReader(data)).read(use_threads=False)
        note = json.loads((table.schema.metadata or {}).get(_NOTE, b"{}"))
        columns = table.to_pydict()
        for name in columns.keys() & note.get("json", ()):
            columns[name] = [None if text is None else json.loads(text) for text in columns[name]]
    except (arrow.ArrowException, OSError, ValueError, TypeError) as error:
        raise BadData(f"it is no sound Parquet table ({error})") from None
    if KEY not in columns:
        raise BadData(f"it has no column {KEY}, only {', '.join(columns)}")
    keys, sparse = columns.pop(KEY), set(note.get("sparse", ()))
    rows = {
        str(key): {
            name: values[number]
            for name, values in columns.items()
            if values[number] is not None or name not in sparse
        }
        for number, key in enumerate(keys)
    }
    if len(rows) < len(keys):
        raise BadData(f"a key is repeated in its column {KEY}")
    return rows
