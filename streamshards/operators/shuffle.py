"""The `shuffle` stage. It has no node: the origin reads in another order."""

from dataclasses import dataclass

from ..contracts.recipe import Recipe, Stage
from ..core.errors import ConfigError, check_int


@dataclass(frozen=True, repr=False)
class Shuffle(Stage):
    name = "shuffle"
    per_sample = shuffles = True
    buffer: int
    open_shards: int = 16

    def __post_init__(self) -> None:
        check_int("buffer", self.buffer)
        check_int("open_shards", self.open_shards)

    def check_after(self, recipe: Recipe) -> None:
        for stage in recipe.all_stages():
            if not stage.per_sample:
                raise ConfigError(f"shuffle() acts at the source, so put it before {stage.name}()")
        if any(isinstance(stage, Shuffle) for stage in recipe.stages):
            raise ConfigError(
                "the pipeline shuffles already; one shuffle() covers shards and samples"
            )
        if any(origin.owns_order for origin in recipe.all_origins()):
            raise ConfigError("a sampler owns the order, so shuffle there and not with shuffle()")

    def joined_to(self, before: list[Stage], recipe: Recipe) -> list[Stage]:
        return before
