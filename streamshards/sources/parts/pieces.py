"""An input that may grow, cut into the shards of a job."""

from collections.abc import Sequence
from typing import Any

from ...contracts.source import Source
from ...core.errors import ConfigError
from ...core.urls import ShardUrl
from ...io.output.file_names import shard_path
from ..job_shards import PIECE_MARK, PIECES, JobShard, shortest_names, with_distinct_names
from .counting import CountingSource


class Pieces(CountingSource):
    """The parts of `source` are pairs of a path and a number.

    `is_fixed` if another number of pieces would deal all samples anew.
    """

    grows = True

    def __init__(self, source: Source, arguments: dict[str, Any], is_fixed: bool = False) -> None:
        super().__init__(source)
        self._is_fixed = is_fixed
        self._arguments, self.urls = arguments, [ShardUrl(path) for path, _ in self._parts]

    def arguments(self) -> dict[str, Any]:
        return self._arguments

    def job_shards(self) -> list[JobShard]:
        paths = list(dict.fromkeys(map(str, self.urls)))
        names = dict(zip(paths, shortest_names(paths)))
        return with_distinct_names(
            JobShard(f"{path}{PIECE_MARK}{number}", f"{names[path]}{PIECES}/{number:05d}", part)
            for part, (path, number) in enumerate(self._parts)
        )

    def check_cut(self, known: Sequence[str]) -> None:
        if self._is_fixed and known_counts(self.urls[:1], known)[0] not in (0, len(self.urls)):
            raise ConfigError(
                f"{self.urls[0]} changed while the job's ranks were starting; run this one again"
            )


def known_counts(paths: Sequence[str], known: Sequence[str]) -> list[int]:
    """How many pieces of each path a job's folder has, given the names of its shards."""
    counts: dict[str, int] = {}
    for name in known:
        folder, found, number = name.rpartition(f"{PIECES}/")
        if found and number.isdecimal():
            counts[shard_path(folder)] = max(counts.get(shard_path(folder), 0), int(number) + 1)
    return [counts.get(shard_path(name), 0) for name in shortest_names(paths)]
