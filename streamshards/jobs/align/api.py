"""Turns one large table, keyed by URL or by hash, into a side file for each shard."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...api.pipeline import Pipeline
from ...core.errors import ConfigError, Skip, StreamShardsError, describe, import_extra
from ...core.limits import DEFAULT_LIMITS
from ...core.masking import mask
from ...io.output.file_names import path_fault, shard_path
from ...io.output.locations import Location
from ...sidecars.rows import KEY, SIDE_FORMATS
from ...sources.job_shards import JobShard, listed_shards, with_distinct_names
from ...transforms.records import Values
from ...transforms.tables.id_lists import HEX_ID, plain_id
from ..database import scratch_database
from ..engine.options import RunOptions
from ..engine.sinks import Outcome, ShardWriter
from ..engine.worker import Worker
from ..job_input import JobInput
from .keyed_table import KeyedTable

_ROWS_AT_ONCE = 8192
# The table's columns are called c0, c1 and so on, so none of the user's text is in the query.
_QUERY = f"""
    SELECT samples.shard, samples.place, samples.key, rows.* EXCLUDE (id)
    FROM rows JOIN samples ON samples.id = CASE
        WHEN regexp_full_match(trim(rows.id), '{HEX_ID}') THEN lower(trim(rows.id))
        ELSE trim(rows.id) END
    ORDER BY samples.shard
"""


@dataclass
class Alignment:
    """A sample is `ambiguous` if the table has different rows for its id. It gets none."""

    shards: int = 0
    matched: int = 0
    unmatched: int = 0
    ambiguous: int = 0
    table_rows: int = 0
    faults: list[Skip] = field(default_factory=list)


def align(
    pipeline: Pipeline,
    table: KeyedTable,
    on: str,
    out: Location,
    *,
    overwrite: bool,
    megabytes: int,
    shown: Callable[[Iterable[Any], str], Iterable[Any]],
) -> Alignment:
    """`shown` is given each long loop and its unit, for a progress bar."""
    arrow, duckdb = (import_extra(name, "align") for name in ("pyarrow", "duckdb"))
    urls = list(pipeline._recipe.origin.urls)
    named = (shard._replace(name=shard_path(shard.name)) for shard in listed_shards(urls))
    shards, result = with_distinct_names(named), Alignment()
    if len(shards) < len(urls):
        raise ConfigError("a shard is named twice")
    _check_outputs(shards, out, overwrite)
    # The samples are hashed and the table is streamed, whatever the optimizer would guess.
    fixed = "join_order,build_side_probe_side"
    try:
        with scratch_database("align", megabytes, disabled_optimizers=fixed) as database:
            counts = _store_samples(database, arrow, pipeline, on, table, result, shown)
            database.register("rows", table.reader(lambda batches: shown(batches, "batches")))
            matches = database.sql(_QUERY).to_arrow_reader(_ROWS_AT_ONCE)
            _write_all(matches, shards, counts, table, out, result, database)
    except (duckdb.Error, arrow.ArrowException, OSError) as error:
        raise table.failure or StreamShardsError(
            f"the join failed: {describe(error)}. It uses --memory, and the disk of TMPDIR"
        ) from None
    result.table_rows = table.rows
    return result


def _check_outputs(shards: Sequence[JobShard], out: Location, overwrite: bool) -> None:
    for shard, format in itertools.product(shards, SIDE_FORMATS):
        if fault := path_fault(f"{shard.name}.{format}"):
            raise ConfigError(f"{mask(shard.url)}: {fault}")
        path = out / f"{shard.name}.{format}"
        may_replace = overwrite and format == "parquet" and str(path) != shard.url
        if not may_replace and path.is_file():
            remedy = ", or pass --overwrite" if format == "parquet" and not overwrite else ""
            raise ConfigError(f"{path} is there already; name another folder{remedy}")


def _store_samples(
    database: Any,
    arrow: Any,
    pipeline: Pipeline,
    on: str,
    table: KeyedTable,
    result: Alignment,
    shown: Callable[[Iterable[Any], str], Iterable[Any]],
) -> dict[int, int]:
    """Returns the number of samples in each shard that is whole."""

    def key_and_id(sample: dict[str, Any]) -> tuple[str, str]:
        text = Values(sample, DEFAULT_LIMITS).id_in(on)
        sample[KEY].encode(), text.encode()  # a table has no place for what is not UTF-8
        return sample[KEY], plain_id(text, table.has_number_ids)

    database.execute("CREATE TABLE samples (shard INT, place BIGINT, key TEXT, id TEXT)")
    job_input = JobInput(pipeline.map(key_and_id).batch(_ROWS_AT_ONCE, collate=list))
    writers: dict[JobShard, _SampleIds] = {}
    worker = Worker(
        job_input,
        RunOptions(workers=0),
        job_input.shards,
        lambda shard: writers.setdefault(shard, _SampleIds(shard, database, arrow)),
    )
    counts = {}
    with contextlib.closing(worker.outcomes()) as outcomes:
        for outcome in shown(outcomes, "shards"):
            reading = writers.pop(outcome.shard).reading
            result.faults += reading.skipped
            if reading.complete:
                counts[outcome.shard.part] = outcome.rows
            if reading.skipped and not any(counts.values()) and reading.complete:
                raise ConfigError(
                    f"no sample of {mask(reading.url)} has an id: {reading.skipped[0].reason}"
                )
    return counts


class _SampleIds(ShardWriter):
    """Puts a shard's keys and ids into the table of samples."""

    def __init__(self, shard: JobShard, database: Any, arrow: Any) -> None:
        super().__init__(shard)
        self._database, self._arrow, self._count = database, arrow, 0

    def add(self, batch: list[tuple[str, str]]) -> None:
        places, (keys, ids) = range(self._count, self._count + len(batch)), zip(*batch)
        columns = {"shard": [self.shard.part] * len(batch), "place": places, "key": keys, "id": ids}
        self._database.from_arrow(self._arrow.table(columns)).insert_into("samples")
        self._count += len(batch)

    def finish(self) -> Outcome:
        return Outcome(self.shard, self._count)


def _write_all(
    matches: Any,
    shards: Sequence[JobShard],
    counts: dict[int, int],
    table: KeyedTable,
    out: Location,
    result: Alignment,
    database: Any,
) -> None:
    parquet = import_extra("pyarrow.parquet", "align")
    groups = _by_shard(matches)
    number, found = next(groups, (None, None))
    if number is None and any(counts.values()):
        (own,) = database.execute("SELECT id FROM samples LIMIT 1").fetchone()
        raise ConfigError(
            f"no sample is in the table. A sample's id is {own!r}, and one of the table's is "
            f"{table.example!r}; --on and --column say what to compare"
        )
    for shard, named in enumerate(shards):
        rows = matches.schema.empty_table()
        if shard == number:
            rows, (number, found) = found, next(groups, (None, None))
        if shard in counts:
            rows, ambiguous = _unambiguous(rows)
            rows = rows.drop_columns(["shard", "place"]).rename_columns([KEY, *table.names])
            with (out / f"{named.name}.parquet").writer() as file:
                parquet.write_table(rows, file, write_page_checksum=True)
            result.shards += 1
            result.matched += rows.num_rows
            result.ambiguous += ambiguous
            result.unmatched += counts[shard] - rows.num_rows - ambiguous


def _by_shard(matches: Any) -> Iterator[tuple[int, Any]]:
    arrow = import_extra("pyarrow", "align")

    def pieces() -> Iterator[tuple[int, Any]]:
        for batch in matches:
            start = 0
            for number, run in itertools.groupby(batch["shard"].to_pylist()):
                yield number, batch.slice(start, count := sum(1 for _ in run))
                start += count

    for number, group in itertools.groupby(pieces(), lambda piece: piece[0]):
        yield number, arrow.Table.from_batches([batch for _, batch in group])


def _unambiguous(rows: Any) -> tuple[Any, int]:
    """One row for each sample, in the shard's order. Rows that are equal count as one."""
    rows, kept, ambiguous, start = rows.sort_by("place"), [], 0, 0
    for _, run in itertools.groupby(rows["place"].to_pylist()):
        count = sum(1 for _ in run)
        if count == 1 or len(set(map(repr, rows.slice(start, count).to_pylist()))) == 1:
            kept.append(start)
        else:
            ambiguous += 1
        start += count
    return rows.take(kept) if kept else rows.slice(0, 0), ambiguous
