"""Where a loader's time goes."""

import dataclasses
import time
from dataclasses import dataclass, field
from typing import Any


@dataclass
class StageStats:
    name: str
    items: int = 0
    seconds: float = 0.0
    starved: float = 0.0
    blocked: float = 0.0
    parallel: bool = False


@dataclass
class Stats:
    delivered: int = 0
    steps: int = 0
    filtered: int = 0
    skipped: int = 0
    skipped_shards: int = 0
    padded_steps: int = 0
    padded_rows: int = 0
    seconds: float = 0.0
    consumer_wait: float = 0.0
    workers: int = 0
    stages: list[StageStats] = field(default_factory=list)

    def add_stage(self, name: str) -> StageStats:
        self.stages.append(StageStats(name))
        return self.stages[-1]

    def __post_init__(self) -> None:
        self._since: float | None = None

    def time_pass(self, running: bool) -> None:
        now = time.perf_counter()
        self.seconds += now - (self._since or now)
        self._since = now if running else None

    def snapshot(self) -> dict[str, Any]:
        self.time_pass(self._since is not None)
        return dataclasses.asdict(self)
