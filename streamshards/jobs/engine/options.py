"""How a job is run, whatever it makes."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ...core.errors import ConfigError, check_choice, check_int

_MOST_CALLS = 4096


@dataclass(frozen=True, kw_only=True)
class Options:
    """Its fields are keywords of a public function, and flags of its command."""

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(**{name: arguments[name] for name in cls.names() if name in arguments})


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    concurrency: int = 1
    seed: int = 0
    overwrite: bool = False
    retry_skipped: bool = False
    limit: int | None = None
    rank: int | None = None
    world_size: int | None = None
    engine: str = "local"
    actors: int | None = None
    workers: int | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        check_choice("engine", self.engine, "local", "ray")
        if self.actors is not None and check_int("actors", self.actors) and self.engine != "ray":
            raise ConfigError("actors belong to the ray engine")
        if check_int("concurrency", self.concurrency) > _MOST_CALLS:
            raise ConfigError(
                f"concurrency may be at most {_MOST_CALLS}; for more, start more ranks"
            )
        check_int("seed", self.seed, -(1 << 63))
        if self.limit is not None:
            check_int("limit", self.limit)
