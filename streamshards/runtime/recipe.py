"""A source with its stages, and the rules for which stage may follow which."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ..core.errors import ConfigError
from ..core.limits import DEFAULT_LIMITS, Limits
from ..core.operation import Operation
from ..core.transform import Transform
from ..operators.flow import Shuffle
from ..sources.iterable import Iterated
from ..sources.manifest.manifests import Manifest
from ..sources.map_style import MapStyle
from ..sources.tar.shards import Shards
from ..transforms.cache.sample_cache import Cache
from ..transforms.stacking import Batch

_BEFORE_BATCH = ("decode_image", "alt_text", "decode_arrays", "decode_video", "join", "batch")


@dataclass(frozen=True, repr=False)
class Mix:
    parts: tuple["Recipe", ...]
    weights: tuple[float, ...]
    stop: str

    def __repr__(self) -> str:
        return f"mix({list(self.parts)}, weights={list(self.weights)}, stop={self.stop!r})"


Source: TypeAlias = Shards | Manifest | MapStyle | Iterated | Mix


class Recipe(NamedTuple):
    source: Source
    stages: tuple[Operation, ...] = ()

    def __repr__(self) -> str:
        return ".".join(map(repr, (self.source, *self.stages)))

    def all_stages(self) -> Iterator[Operation]:
        """Those of a mix's parts too."""
        for part in self.source.parts if isinstance(self.source, Mix) else ():
            yield from part.all_stages()
        yield from self.stages

    def all_sources(self) -> Iterator[Source]:
        if isinstance(self.source, Mix):
            for part in self.source.parts:
                yield from part.all_sources()
        else:
            yield self.source

    def has(self, kind: type[Operation]) -> bool:
        return any(isinstance(stage, kind) for stage in self.all_stages())

    @property
    def targets(self) -> list[str]:
        """The devices that its stages name."""
        stages = self.all_stages()
        return [stage.target for stage in stages if isinstance(stage, Transform) and stage.target]

    @property
    def limits(self) -> Limits:
        source = next(self.all_sources())
        return source.limits if isinstance(source, Shards | Manifest) else DEFAULT_LIMITS

    def then(self, stage: Operation) -> "Recipe":
        if stage.name in _BEFORE_BATCH and self.has(Batch):
            raise ConfigError(f"{stage.name}() works on samples, so it cannot follow batch()")
        if isinstance(stage, Shuffle):
            self._check_shuffle()
        if isinstance(stage, Cache):
            self._check_cache()
        return Recipe(self.source, (*self.stages, stage))

    def _first_stream_stage(self) -> Operation | None:
        per_sample = Transform | Shuffle | Cache
        return next((each for each in self.all_stages() if not isinstance(each, per_sample)), None)

    def _check_shuffle(self) -> None:
        if stage := self._first_stream_stage():
            raise ConfigError(f"shuffle() acts at the source, so put it before {stage.name}()")
        if any(isinstance(stage, Shuffle) for stage in self.stages):
            raise ConfigError(
                "the pipeline shuffles already; one shuffle() covers shards and samples"
            )
        if any(
            isinstance(each, MapStyle) and each.sampler is not None for each in self.all_sources()
        ):
            raise ConfigError("a sampler owns the order, so shuffle there and not with shuffle()")

    def _check_cache(self) -> None:
        if isinstance(self.source, Mix):
            raise ConfigError("put cache() on each part of the mix")
        if stage := self._first_stream_stage():
            raise ConfigError(f"cache() keeps samples, so put it before {stage.name}()")
        for stage in self.stages:
            if isinstance(stage, Transform) and (stage.is_random or stage.target):
                why = (
                    "is random, and would give one draw for ever"
                    if stage.is_random
                    else "uses a device"
                )
                raise ConfigError(f"put cache() before {stage.name}(), which {why}")
