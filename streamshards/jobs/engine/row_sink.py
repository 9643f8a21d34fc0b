"""A row for each sample, from a function: the sink of `annotate`, `caption` and `score`."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from ...core.errors import ConfigError
from ...sidecars.rows import FLAGS, Rows, dump_rows
from ...sources.job_shards import JobShard
from ...sources.parts.seeking import Entry
from ..folder.description import Layout
from ..folder.journal import Results
from ..folder.shard_files import ShardFiles
from .calls import COUNT, Caller, keys_of
from .column_types import ColumnTypes
from .sinks import Plan, Sink, StoredShard

Redo = Callable[[dict[str, Any]], Any]
_MOST_LABELS = 1000


class RowSink(Sink):
    """`redo` picks the finished rows that are to be done again."""

    def __init__(self, call: Caller, format: str, redo: Redo | None) -> None:
        self.call, self.function, self.redo = call, call.function, redo
        self.layout = Layout("rows", "", format)

    def writer(self, plan: Plan, shard: JobShard, update: bool) -> StoredShard:
        if self.layout.format == "parquet" and self.call.types is None:
            self.call.types = ColumnTypes(self.function.types, plan.folder)
        self.call.has_worked |= plan.options.retry_skipped and update
        return _ShardRows(plan, shard, update, self)

    def wants_update(self, files: ShardFiles) -> bool:
        return self.redo is not None and any(map(self.redo, files.rows().values()))


class _ShardRows(StoredShard):
    """Each batch is journalled as it returns, and the output is made of the journal."""

    def __init__(self, plan: Plan, shard: JobShard, update: bool, sink: RowSink) -> None:
        super().__init__(plan, shard, update)
        self._call, self._redo, self._format = sink.call, sink.redo, sink.layout.format
        self._asked: set[str] = set()
        self._before: Rows = {}  # the earlier rows of the samples that are done again
        self._earlier, self._counting = Results({}, {}), threading.Lock()
        if self.earlier:
            skips = {s["key"]: (s["stage"], s["reason"]) for s in self.earlier.skipped}
            self._earlier = Results(self.files.rows(), skips)
            self.removed_before.update(self.earlier.removed or {})

    def wants(self, entry: Entry) -> bool:
        if (key := entry.key) in self.met:
            entry.problem = "an earlier sample has the same key"
            return True
        super().wants(entry)
        is_done = self.journal.has(key, self.met[key]) or self._keeps_earlier(key)
        if is_done and self._redo and (row := self.journal.rows.get(key)) and self._redo(row):
            self._before[key] = row
        elif is_done and not (self.plan.options.retry_skipped and key in self.journal.skipped):
            return False
        self._asked.add(key)
        return True

    def add(self, batch: Any) -> None:
        for key in (keys := keys_of(batch)):
            if key not in self._asked:
                raise ConfigError(
                    "a job needs each sample once, under the key that it was read with, and the "
                    f"pipeline gives {key!r} twice or under another key"
                )
            self._asked.remove(key)
        if self._redo and isinstance(batch, dict):
            batch["__before__"] = [self._before.get(key) for key in keys]
        results = self._call(batch, self.shard.name)
        # A second try that fails leaves what the first one gave.
        kept = {key: self._before[key] for key in results.skipped if key in self._before}
        skipped = {key: why for key, why in results.skipped.items() if key not in kept}
        rows = {
            key: {name: value for name, value in row.items() if not name.startswith("__")}
            for key, row in results.rows.items()
        }
        # A short batch may end a broken shard, and would shift the batches of the mended one.
        is_short = len(keys) < (self.plan.input.batch_size or 0) and not self._before
        is_durable = self._call.has_worked and not (is_short and self._call.is_alone)
        with self.plan.folder.writing():
            self.journal.add(Results(rows | kept, skipped), self._digests(keys), is_durable)
        with self._counting:
            for label in (each for row in results.rows.values() for each in row.get(COUNT, ())):
                if label in self.counts or len(self.counts) < _MOST_LABELS:
                    self.counts[label] += 1

    @property
    def must_wait(self) -> bool:
        return not self._call.has_worked and bool(self.journal.skipped) and not self.journal.rows

    def complete(self) -> None:
        journal, types = self.journal, self._call.types
        # A sample that a stage has skipped this time must not stand twice among the skips.
        by_stages = {skip.key for skip in self.reading.skipped}
        for key in self.met:
            if key in journal.skipped and not (key in by_stages and key in self._asked):
                self.skip(key, *journal.skipped[key])
        rows = {key: journal.rows[key] for key in self.met if key in journal.rows}
        self.rows, self.flags = len(rows), _count_flags(rows)
        self.output.write(dump_rows(rows, self._format, types.known() if types else {}))

    def _keeps_earlier(self, key: str) -> bool:
        known = self.earlier.fingerprint.digests if self.earlier else None
        if known is not None and known.get(key) != self.met[key]:
            return False
        if key in self._earlier.rows:
            results = Results({key: self._earlier.rows.pop(key)}, {})
        elif key in self._earlier.skipped:
            results = Results({}, {key: self._earlier.skipped[key]})
            if self.plan.options.retry_skipped:
                return False
        else:  # a row that the user has taken out stays out
            return self.earlier is not None
        self.journal.add(results, self._digests([key]), durable=False)
        return True

    def _digests(self, keys: list[str]) -> dict[str, str]:
        return {key: digest for key in keys if (digest := self.met[key])}


def _count_flags(rows: Rows) -> dict[str, dict[str, int]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows.values():
        for column, value in row.items():
            if column.endswith(FLAGS) and isinstance(value, list):
                counts[column.removesuffix(FLAGS)].update(map(str, value))
    return {field: dict(each) for field, each in counts.items()}
