"""How a job reads its pipeline shard by shard."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ..api.loader import Loader
from ..api.pipeline import Pipeline
from ..contracts.recipe import Recipe
from ..core.errors import ConfigError
from ..core.limits import DEFAULT_LIMITS
from ..io.content_digests import digest
from ..operators.batch import Batch
from ..sidecars import legacy
from ..sidecars.fingerprint import Comparison, Fingerprint, sample_digest, samples_digest
from ..sidecars.record import ShardRecord
from ..sources.job_shards import JobShard
from ..sources.parts.reading import Parts
from ..sources.parts.seeking import Entries, Entry, JobSource, PartRequest, SeekingSource
from ..transforms.tables.join import Join

# Is given the number of a shard as it is opened, and returns what tells which samples to pass on.
Chooser: TypeAlias = Callable[[int], Callable[[Entry], bool]]
# Each worker holds a prepared batch, and a few are plenty to keep a model busy.
_MOST_WORKERS = 4
_NO_PLACE_IN_A_JOB = ("shuffle", "reshuffle", "repeat", "take", "flat_map", "pack", "compose")


class JobInput:
    """`known` and `is_older` tell of the job's folder, as `JobSource` takes them."""

    def __init__(
        self, pipeline: Pipeline, known: Sequence[str] = (), is_older: bool = False
    ) -> None:
        origin, stages = recipe = pipeline._recipe
        for stage in stages:
            if stage.name in _NO_PLACE_IN_A_JOB:
                raise ConfigError(
                    f"a job does each sample once, shard by shard, so its pipeline cannot have "
                    f"{stage.name}()" + ("; limit= tries a few" if stage.name == "take" else "")
                )
        if not isinstance(origin, JobSource):
            raise ConfigError(
                "a job needs named shards, so its pipeline must start at ss.shards, ss.manifest or "
                f"ss.source, and this one starts at {origin!r}"
            )
        self.source, self.limits = origin.for_job(known, is_older), recipe.limits
        self.shards = self.source.job_shards()
        self._stages = tuple(origin.with_own_stages(list(stages)))
        self._joins = [stage.files for stage in stages if isinstance(stage, Join)]
        batches = [stage for stage in stages if isinstance(stage, Batch) and not stage.cost]
        self.batch_size = batches[0].size if batches else None

    def loader(
        self, shards: Sequence[JobShard], chooser: Chooser, seed: int, workers: int | None
    ) -> Loader:
        source = _Chosen(self.source, [shard.part for shard in shards], chooser)
        return Pipeline(Recipe(Parts(source), self._stages)).loader(
            seed=seed,
            workers=min(_MOST_WORKERS, os.cpu_count() or 1) if workers is None else workers,
            prefetch=1,
            rank=0,
            world_size=1,
            on_error="skip-shards",
            max_skipped=1,
        )

    def reading(self) -> dict[str, Any]:
        """The settings that decide which samples a shard gives, where they are not the default."""
        settings = {
            name: value
            for name, value in dataclasses.asdict(self.limits).items()
            if value != getattr(DEFAULT_LIMITS, name) and name not in ("shards", "waiting_bytes")
        }
        require = self.source.arguments().get("require")
        return settings | ({"require": require} if require else {})

    def version(self, shard: JobShard) -> str | None:
        return self.source.version(shard)

    def joined(self, shard: JobShard) -> str | None:
        """A digest of the files that the pipeline joins to the shard."""
        digests = [files.content_digest(self.source.urls[shard.part]) for files in self._joins]
        return digest(ascii(digests).encode()) if digests else None

    def lacking_side_file(self, shard: JobShard) -> str | None:
        url = self.source.urls[shard.part]
        return next((files.name(url) for files in self._joins if not files.paths(url)), None)

    def fingerprint(self, shard: JobShard) -> Fingerprint:
        return Fingerprint(reading=self.reading(), joined=self.joined(shard)).of(shard, self)

    def compare(self, shard: JobShard, record: ShardRecord, thorough: bool) -> Comparison:
        """If `thorough`, what can be read only once is left unread, so that it can be done."""
        then = record.fingerprint
        if shard.is_gone:
            return Comparison("unknown")
        if shard.reads_once and thorough:
            return Comparison("differs")
        if not (then.whole or then.samples):
            return legacy.compare(then, shard, self)
        return then.compare(record.shard, shard, self, thorough)

    def read_again(self, shard: JobShard) -> str | None:
        digests: dict[str, str] = {}

        def note(entry: Entry) -> bool:
            digests.setdefault(entry.key, sample_digest(entry))
            return False

        with self.loader([shard], lambda _: note, seed=0, workers=0) as loader:
            for reading, batches in loader.by_shard():
                list(batches)
                if reading.complete:
                    return samples_digest(digests)
        return None


class _Chosen(SeekingSource):
    """Some parts of a source, less the samples that are done. Those are never decoded."""

    def __init__(self, source: SeekingSource, parts: list[int], by: Chooser) -> None:
        self._source, self._parts, self._chooser = source, parts, by
        self.urls, self.limits = [source.urls[part] for part in parts], source.limits

    def entries(self, request: PartRequest, cleanup: contextlib.ExitStack) -> Entries:
        inner = self._source.entries(request._replace(part=self._parts[request.part]), cleanup)
        cleanup.callback(inner.close)
        return self._wanted(inner, request.part)

    def _wanted(self, entries: Entries, number: int) -> Entries:
        wants = self._chooser(number)
        for entry in entries:
            if not isinstance(entry, Entry) or entry.problem or wants(entry):
                yield entry

    def count_at(self, part: int) -> int:
        raise TypeError("a job does not count its samples ahead")

    def identity(self) -> dict[str, Any]:
        return {}

    def namesakes_before(self, part: int) -> int:
        return 0  # so that draws do not depend on which shards are left
