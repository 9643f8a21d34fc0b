"""The settings of a loader."""

import numbers
from dataclasses import dataclass
from typing import Any

from ..core.errors import ConfigError, check_choice, check_int
from ..distributed.ranks import find_ranks
from .policy import MODES


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `pipeline.loader`, and the place of a DataLoader's worker."""

    seed: int = 0
    workers: int | None = None
    processes: int = 0
    prefetch: int = 2
    rank: int | None = None
    world_size: int | None = None
    group: Any = None
    lanes: int | None = None
    even: str = "auto"
    epoch_samples: int | None = None
    on_error: str = "raise"
    max_skipped: float = 0.1
    progress: bool = False
    moved: bool = False
    worker: int = 0
    num_workers: int = 1
    checking: bool = False  # see `StreamContext`

    def __post_init__(self) -> None:
        optional = {"workers": 0, "rank": 0, "world_size": 1, "lanes": 1, "epoch_samples": 1}
        for name, least in {"seed": -(1 << 63), "processes": 0, "prefetch": 0, **optional}.items():
            if getattr(self, name) is not None or name not in optional:
                # As plain ints, since a NumPy integer would hash and save differently.
                object.__setattr__(self, name, check_int(name, getattr(self, name), least))
        check_choice("even", self.even, "auto", "pad", "off")
        check_choice("on_error", self.on_error, *MODES)
        if not isinstance(self.max_skipped, numbers.Real) or not 0 <= self.max_skipped <= 1:
            raise ConfigError(f"max_skipped must be a share from 0 to 1, not {self.max_skipped!r}")
        if self.workers == 0 and self.processes:
            raise ConfigError(
                "workers=0 keeps all in the caller's thread, so it takes no processes="
            )
        if self.rank is not None and self.world_size is not None:
            find_ranks(self.rank, self.world_size, None)
