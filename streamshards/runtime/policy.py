"""What is done about bad samples and broken shards."""

import logging
import time
from collections import deque

from ..contracts.stats import Stats
from ..core.errors import DataError, SampleError, ShardError, Skip, StreamShardsError
from ..core.masking import printable

log = logging.getLogger("streamshards")
MODES = {"raise": (), "skip": (SampleError,), "skip-shards": (SampleError, ShardError)}
_RECORDS, _LEAST_SEEN, _LEAST_SHARDS = 1000, 1000, 100
_LOGGED_AT_FIRST, _SECONDS_BETWEEN_LOGS = 5, 30.0


class Policy:
    def __init__(self, on_error: str, max_skipped: float, stats: Stats) -> None:
        self.records: deque[Skip] = deque(maxlen=_RECORDS)
        self.skippable: tuple[type[DataError], ...] = MODES[on_error]
        self._max_skipped, self._stats = max_skipped, stats
        self._logged_at = 0.0

    def skip(self, error: StreamShardsError, skipped: int, seen: int) -> Skip:
        """Records the error or raises it. The counts are those of the epoch, this one included."""
        if not isinstance(error, self.skippable):
            raise error
        record = error.record()
        self.records.append(record)
        if isinstance(error, ShardError):
            self._stats.skipped_shards += 1
        else:
            self._stats.skipped += 1
        if skipped > self._max_skipped * max(seen, _LEAST_SEEN):
            raise StreamShardsError(
                f"{skipped} of {seen} samples were skipped, which is past max_skipped="
                f"{self._max_skipped}. Mend the data or raise that share. The last: {_line(record)}"
            ) from error
        now = time.monotonic()
        if skipped <= _LOGGED_AT_FIRST or now - self._logged_at >= _SECONDS_BETWEEN_LOGS:
            self._logged_at = now
            log.warning("skipped %s (%d so far)", _line(record), skipped)
        return record

    def check_broken(self, broken: int, shards: int, error: ShardError) -> None:
        """A broken shard is one skip among the samples, so it has a budget of its own."""
        most = max(self._max_skipped, 0.5) * shards
        if broken > min(self._max_skipped * max(shards, _LEAST_SHARDS), max(most, 2)):
            raise StreamShardsError(
                f"{broken} of this rank's {shards} shards are broken, which is past max_skipped="
                f"{self._max_skipped}. Mend them or raise that share. The last: {error}"
            ) from error

    def nothing_left(self, skipped: int) -> StreamShardsError:
        last = f" The last: {_line(self.records[-1])}" if self.records else ""
        return StreamShardsError(f"the pass gave nothing, and {skipped} were skipped.{last}")


def log_total(skipped: int, seen: int) -> None:
    if skipped:
        log.warning("skipped %d of %d in this pass; loader.skipped has the latest", skipped, seen)


def _line(record: Skip) -> str:
    what = "the rest" if record.key is None else f"key {record.key!r}"
    return f"{what} of {printable(record.url)} in stage {record.stage}: {record.reason}"
