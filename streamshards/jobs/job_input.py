"""How a job reads its pipeline shard by shard, and what it notes of each to know it again."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from ..api.loader import Loader
from ..api.pipeline import Pipeline
from ..contracts.recipe import Recipe
from ..core.errors import ConfigError
from ..core.limits import DEFAULT_LIMITS
from ..core.urls import ShardUrl
from ..io.content_digests import START_BYTES, digest, tar_digest
from ..operators.batch import Batch
from ..sources.manifest.manifests import Manifest
from ..sources.parts.reading import Parts
from ..sources.parts.seeking import Entries, Entry, PartRequest, SeekingSource
from ..sources.tar.shards import Shards
from ..transforms.tables.join import Join
from .splitting import split_of
from .task import Task

# Is given the number of a shard as it is opened, and returns what tells which samples to pass on.
Chooser: TypeAlias = Callable[[int], Callable[[Entry], bool]]
# Each worker holds a prepared batch, and a few are plenty to keep a model busy.
_MOST_WORKERS = 4
_NO_PLACE_IN_A_JOB = ("shuffle", "reshuffle", "repeat", "take", "flat_map", "pack", "compose")


class JobInput:
    """`known` are the names of the outputs so far, which decide how a growing input is split."""

    def __init__(
        self, pipeline: Pipeline, workers: int | None, seed: int, known: Callable[[], list[str]]
    ) -> None:
        if not isinstance(pipeline, Pipeline):
            raise ConfigError(f"a job takes a pipeline, not {type(pipeline).__name__}")
        recipe = pipeline._recipe
        for stage in recipe.stages:
            if stage.name in _NO_PLACE_IN_A_JOB:
                raise ConfigError(
                    f"a job does each sample once, shard by shard, so its pipeline cannot have "
                    f"{stage.name}()" + ("; limit= tries a few" if stage.name == "take" else "")
                )
        if not recipe.is_batched:
            raise ConfigError("a job's function takes batches, so end the pipeline with .batch(n)")
        self._split = split_of(recipe.origin, known)
        self._stages = tuple(recipe.origin.with_own_stages(list(recipe.stages)))
        self._workers = min(_MOST_WORKERS, os.cpu_count() or 1) if workers is None else workers
        self._seed = seed
        self.tasks, self.grows, self.limits = self._split.tasks, self._split.grows, recipe.limits
        batches = [stage for stage in recipe.stages if isinstance(stage, Batch) and not stage.cost]
        self.batch_size = batches[0].size if batches else None

    def settings(self) -> dict[str, Any]:
        """Those that decide which samples a shard gives, where they are not the default."""
        settings = {
            name: value
            for name, value in dataclasses.asdict(self.limits).items()
            if value != getattr(DEFAULT_LIMITS, name) and name not in ("shards", "waiting_bytes")
        }
        return settings | ({"require": self._split.require} if self._split.require else {})

    def loader(self, tasks: Sequence[Task], chooser: Chooser) -> Loader:
        source = _Chosen(*self._split.open(tasks), chooser)
        return Pipeline(Recipe(Parts(source), self._stages)).loader(
            seed=self._seed,
            workers=self._workers,
            prefetch=1,
            rank=0,
            world_size=1,
            on_error="skip-shards",
            max_skipped=1,
        )

    def version(self, task: Task) -> str | None:
        """Stays the same while the shard does."""
        return self._split.version(task)

    def joined(self, task: Task) -> str | None:
        """A digest of the files that the pipeline joins to the shard."""
        url = self._split.url_of(task)
        digests = [join.files.content_digest(url) for join in self._joins]
        return digest(ascii(digests).encode()) if digests else None

    def lacks(self, task: Task) -> str | None:
        """Why the shard cannot be joined yet."""
        url = self._split.url_of(task)
        lacking = (join.files.name(url) for join in self._joins if not join.files.paths(url))
        return next((f"there is no {name} for this shard" for name in lacking), None)

    def fingerprint(self, task: Task) -> dict[str, Any]:
        """Fields of the shard's record. It reads a file to its end."""
        found = {"version": self.version(task), "source": task.source()}
        if path := task.file:
            found["start"] = tar_digest(path, self.limits, START_BYTES)
            found["whole"] = tar_digest(path, self.limits)
        return found | {"joined": self.joined(task)}

    def read_again(self, task: Task) -> str | None:
        """The digest of the shard's samples, or None if it is broken."""
        digests: dict[str, str] = {}

        def note(entry: Entry) -> bool:
            digests.setdefault(entry.key, sample_digest(entry.sample or {}))
            return False

        with self.loader([task], lambda _: note) as loader:
            for shard, batches in loader.by_shard():
                list(batches)
                if shard.complete:
                    return samples_digest(digests)
        return None

    @property
    def _joins(self) -> list[Join]:
        return [stage for stage in self._stages if isinstance(stage, Join)]


class _Chosen(SeekingSource):
    """Some parts of a source, less the samples that are done. Those are never decoded."""

    def __init__(
        self, source: SeekingSource, parts: list[int], urls: list[str], by: Chooser
    ) -> None:
        self._source, self._parts, self._chooser = source, parts, by
        self.urls, self.limits = list(map(ShardUrl, urls)), source.limits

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


def description_of(pipeline: Pipeline) -> dict[str, Any]:
    """What decides the samples of a batch, but not how many there are or where they go."""
    origin, stages = pipeline._recipe
    shown = [repr(stage) for stage in stages if stage.name not in ("batch", "to", "join")]
    source = origin.source if isinstance(origin, Parts) else None
    split = "last-dot" if isinstance(source, Shards) and source.last_dot else "first-dot"
    found: dict[str, Any] = {"split": split}
    if isinstance(origin, Manifest):
        found |= {"key": origin.key, "files": list(origin.files)}
    return found | ({"stages": ".".join(shown)} if shown else {})


def sample_digest(sample: Mapping[str, Any]) -> str:
    total = hashlib.sha256()
    for field, data in sorted(sample.items(), key=lambda pair: str(pair[0])):
        if field not in ("__key__", "__url__"):
            for part in _bytes_in(data):
                total.update(ascii((field, len(part))).encode())
                total.update(part)
    return total.hexdigest()[:16]


def samples_digest(digests: Mapping[str, str]) -> str:
    return digest(ascii(sorted(digests.items())).encode())


def _bytes_in(value: Any) -> list[bytes]:
    """An object whose text may differ from run to run counts for nothing."""
    if isinstance(value, bytes):
        return [value]
    if isinstance(value, Mapping):
        return _bytes_in(list(value.items()))
    if isinstance(value, list | tuple):
        return [part for inner in value for part in _bytes_in(inner)]
    if hasattr(value, "tobytes"):
        return [value.tobytes()]
    return [ascii(value).encode()] if isinstance(value, str | int | float) else []
