"""Where a loader's time goes."""

import dataclasses
import time
from collections import Counter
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
class PartStats:
    """Of a part of a mix. `passes` is how often it was read to its end."""

    samples: int = 0
    passes: int = 0


@dataclass
class Stats:
    delivered: int = 0
    steps: int = 0
    filtered: int = 0
    dropped: int = 0
    skipped: int = 0
    skipped_shards: int = 0
    padded_steps: int = 0
    padded_rows: int = 0
    seconds: float = 0.0
    consumer_wait: float = 0.0
    workers: int = 0
    stages: list[StageStats] = field(default_factory=list)
    parts: dict[str, PartStats] = field(default_factory=dict)  # by label, as in `Recipe`

    def add_stage(self, name: str) -> StageStats:
        self.stages.append(StageStats(name))
        return self.stages[-1]

    def distinct(self, label: str) -> str:
        self._labels[label] += 1
        return f"{label} #{self._labels[label]}" if self._labels[label] > 1 else label

    def __post_init__(self) -> None:
        self.removed, self._labels = Counter[str](), Counter[str]()
        self._since: float | None = None

    def time_pass(self, running: bool) -> None:
        now = time.perf_counter()
        self.seconds += now - (self._since or now)
        self._since = now if running else None

    def snapshot(self) -> dict[str, Any]:
        self.time_pass(self._since is not None)
        totals = dataclasses.asdict(self)
        totals["removed"] = self.removed.copy()
        drawn = Counter[str]()
        for label, part in totals["parts"].items():
            drawn[label.rpartition("/")[0]] += part["samples"]
        for label, part in totals["parts"].items():
            part["share"] = part["samples"] / (drawn[label.rpartition("/")[0]] or 1)
        return totals
