"""The table that `align` is given, as a stream of an id and the other columns."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ...api.starters import manifest
from ...core.errors import (
    BadData,
    ConfigError,
    DataError,
    StreamShardsError,
    describe,
    import_extra,
)
from ...core.limits import DEFAULT_LIMITS
from ...core.masking import mask
from ...core.members import find_field
from ...io.listing import list_tables
from ...io.opening import Transport
from ...io.tables import batches_of, check_columns, open_table
from ...transforms.tables.id_lists import id_in_bytes
from ..inputs import is_manifest

_ROWS_AT_ONCE = 8192


class KeyedTable:
    """`failure` keeps a fault of the table, since DuckDB hands on only its text."""

    def __init__(
        self, spec: str, id_column: str, columns: Sequence[str], transport: Transport
    ) -> None:
        self._arrow, self._spec, self._transport = import_extra("pyarrow", "align"), spec, transport
        self._urls = [] if is_manifest(spec) else list_tables(spec, DEFAULT_LIMITS)
        self.failure: StreamShardsError | None = None
        self.rows, self.example, self._url = 0, None, spec
        try:
            schema = self._schema()
            self._id = find_field(dict.fromkeys(schema.names), id_column) or id_column
            others = [name for name in schema.names if name not in (self._id, "__key__")]
            self.columns = [find_field(dict.fromkeys(others), name) or name for name in columns]
            self.columns = list(dict.fromkeys(self.columns)) or others
            self.names = list({name.lower(): name for name in columns}.values()) or others
            if not schema.names:
                raise BadData("it has no rows")
            check_columns([self._id, *self.columns], schema.names)
        except (BadData, OSError) as error:
            raise self._refusal(error) from None
        self._kinds = [schema.field(name).type for name in self.columns]
        self.has_number_ids = self._arrow.types.is_integer(schema.field(self._id).type)

    def reader(self, shown: Callable[[Iterable[Any]], Iterable[Any]]) -> Any:
        """Its columns are `id`, as text, and then `c0`, `c1` and so on."""
        fields = [(f"c{number}", kind) for number, kind in enumerate(self._kinds)]
        schema = self._arrow.schema([("id", self._arrow.large_string()), *fields])

        def batches() -> Iterator[Any]:
            try:
                for batch in shown(self._batches()):
                    ids = self._as_text(batch[self._id])
                    self.rows += len(ids)
                    self.example = self.example or (ids[0].as_py() if len(ids) else None)
                    others = [batch[x].cast(kind) for x, kind in zip(self.columns, self._kinds)]
                    yield self._arrow.record_batch([ids, *others], schema=schema)
            except Exception as error:
                self.failure = (
                    error if isinstance(error, StreamShardsError) else self._refusal(error)
                )
                raise

        return self._arrow.RecordBatchReader.from_batches(schema, batches())

    def _schema(self) -> Any:
        if self._urls:
            self._url = self._urls[0]
            with open_table(self._url, self._transport) as table:
                return table.schema_arrow
        rows = next(self._text_rows(), [])
        try:
            names = dict.fromkeys(name for row in rows for name in row if name[:2] != "__")
            schema = self._arrow.table({x: [row.get(x) for row in rows] for x in names}).schema
        except self._arrow.ArrowException as error:
            raise BadData(f"a column holds values of several types ({error})") from None
        is_unknown, text = self._arrow.types.is_null, self._arrow.string()
        return self._arrow.schema([x.with_type(text) if is_unknown(x.type) else x for x in schema])

    def _batches(self) -> Iterator[Any]:
        names = list(dict.fromkeys([self._id, *self.columns]))
        for url in self._urls:
            self._url = url
            with open_table(url, self._transport) as table:
                check_columns(names, table.schema_arrow.names)
                yield from batches_of(table, names, _ROWS_AT_ONCE)
        for rows in () if self._urls else self._text_rows():
            yield self._arrow.record_batch({x: [row.get(x) for row in rows] for x in names})

    def _text_rows(self) -> Iterator[list[dict[str, Any]]]:
        with manifest(self._spec).loader(rank=0, world_size=1, workers=0) as loader:
            rows = iter(loader)
            try:
                while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
                    yield some
            except DataError as error:  # whose advice is for a loader
                raise BadData(error.reason) from None

    def _as_text(self, ids: Any) -> Any:
        if "binary" in str(ids.type):  # a hash, or text that was stored as bytes
            values = [each and id_in_bytes(each) for each in ids.to_pylist()]
            return self._arrow.array(
                [value or None for value in values], self._arrow.large_string()
            )
        return ids.cast(self._arrow.large_string())

    def _refusal(self, error: Exception) -> ConfigError:
        return ConfigError(mask(f"cannot read the table {self._url}: {describe(error)}"))
