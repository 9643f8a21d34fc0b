"""Each shard's hashes, and the side files that are made of them all."""

import contextlib
import functools
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ...core.errors import StreamShardsError, describe, import_extra
from ...io.output.atomic import json_bytes
from ...sidecars.names import DUPLICATES, RECORDS
from ...sources.job_shards import JobShard
from ...sources.parts.seeking import Entry
from ..database import scratch_database
from ..engine.combination import Combination, Whole
from ..engine.sinks import Plan, Sink, StoredShard, refuse_strangers
from ..folder.description import Layout
from ..folder.state import in_threads
from .grouping import Grouping
from .hashing import PictureHash


class HashSink(Sink):
    layout = Layout("hashes", f"{RECORDS}/hashes/", "parquet", combines=True)

    def writer(self, plan: Plan, shard: JobShard, update: bool) -> StoredShard:
        return _ShardHashes(plan, shard, update)


class DedupSink(HashSink):
    layout = HashSink.layout._replace(kind="dedup", merged=DUPLICATES)

    def __init__(self, distance: int, megabytes: int) -> None:
        self.distance = self.combining = distance
        self.megabytes = megabytes

    def check(self, plan: Plan, shards: Sequence[JobShard]) -> None:
        refuse_strangers(plan.folder.path, "a dedup job")

    def combination(self, whole: Whole) -> Combination:
        return _SideFiles(whole, self)


class _ShardHashes(StoredShard):
    def __init__(self, plan: Plan, shard: JobShard, update: bool) -> None:
        super().__init__(plan, shard, update)
        self._hashes: list[PictureHash] = []

    def wants(self, entry: Entry) -> bool:
        if entry.key in self.met:
            entry.problem = "an earlier sample has the same key"
        return super().wants(entry)

    def add(self, batch: list[PictureHash]) -> None:
        self._hashes += batch

    def complete(self) -> None:
        arrow, parquet = (import_extra(name, "dedup") for name in ("pyarrow", "pyarrow.parquet"))
        kinds = arrow.binary(), arrow.uint64(), arrow.bool_(), arrow.int64()
        rows = [each._replace(key=_stored(each.key))._asdict() for each in self._hashes]
        table = arrow.Table.from_pylist(rows, arrow.schema(zip(PictureHash._fields, kinds)))
        parquet.write_table(table, content := io.BytesIO(), write_page_checksum=True)
        self.output.write(content.getvalue())
        self.rows = len(rows)


class _SideFiles(Combination):
    def __init__(self, whole: Whole, sink: DedupSink) -> None:
        self._whole, self._sink, self._cleanup = whole, sink, contextlib.ExitStack()
        self._names = list(whole.finished)
        self._others = list(whole.reference.finished) if whole.reference else []
        self.paths = [f"{name}.json" for name in self._names]

    def write(self, number: int, file: Any) -> int:
        keys = _hashes(self._whole, self._names[number])["key"].to_pylist()
        rows = {key: {"duplicate_of": None, "matches": None} for key in keys}
        with _database_faults():
            for key, *found in self._grouping.found_in(number):
                kept, match = _pair(self._names, *found[:2]), _pair(self._others, *found[2:])
                rows[key] = {"duplicate_of": kept, "matches": match}
        file.write(json_bytes({_text(key): row for key, row in rows.items()}))
        return len(rows)

    def write_last(self, file: Any) -> None:
        with _database_faults():
            (at_distances, matches), examples = self._grouping.totals(), self._grouping.examples()
        groups = [
            {
                "kept": _pair(self._names, shard, key),
                "count": count,
                "copies": [[*_pair(self._names, *row[3:5]), row[5]] for row in rows],
            }
            for (shard, key, count), rows in itertools.groupby(examples, lambda row: row[:3])
        ]
        report = {"distance": self._sink.distance, "pictures": self._grouping.counts["pictures"]}
        report |= {"duplicates": sum(at_distances.values()), "matches": matches}
        file.write(json_bytes(report | {"at_distances": at_distances, "groups": groups}))

    def close(self) -> None:
        self._cleanup.close()

    @functools.cached_property
    def _grouping(self) -> Grouping:
        database = self._cleanup.enter_context(scratch_database("dedup", self._sink.megabytes))
        grouping = Grouping(database)
        for table, whole in (("pictures", self._whole), ("reference", self._whole.reference)):
            if whole:
                found = in_threads(functools.partial(_hashes, whole), whole.finished)
                for number, hashes in enumerate(found):
                    grouping.add(table, number, hashes)
        grouping.resolve(self._sink.distance)
        return grouping


@contextlib.contextmanager
def _database_faults() -> Iterator[None]:
    try:
        yield
    except import_extra("duckdb", "dedup").Error as error:
        raise StreamShardsError(
            f"the grouping failed: {describe(error)}. It uses --memory, and the disk of TMPDIR. "
            "Finished work is kept"
        ) from None


def _hashes(whole: Whole, name: str) -> Any:
    arrow, parquet = (import_extra(name, "dedup") for name in ("pyarrow", "pyarrow.parquet"))
    data = arrow.BufferReader(whole.folder.files(name).output.read())
    return parquet.ParquetFile(data, page_checksum_verification=True).read(use_threads=False)


def _pair(names: Sequence[str], shard: int | None, key: bytes) -> Any:
    return None if shard is None else [names[shard], _text(key)]


def _stored(key: str) -> Any:
    """A key need not be UTF-8."""
    return key.encode(errors="surrogatepass")


def _text(key: bytes) -> str:
    return key.decode(errors="surrogatepass")
