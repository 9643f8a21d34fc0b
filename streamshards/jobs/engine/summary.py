"""What a job returns, or raises."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ...core.errors import StreamShardsError
from ...core.masking import printable


@dataclass
class Summary:
    """This rank's part of the job. `seconds` leaves out the loading of the model.

    `rows` counts those of the outputs that it wrote, and `counts` the labels in `__count__`.
    `removed` has how many samples each stage took away in this run. `remaining` says what a job
    of several phases still lacks, and is None once it is whole.
    Under `limit`, `tried` has each sample's columns, or its `__skipped__`, with its `__key__`.
    """

    rank: int = 0
    world_size: int = 1
    done: int = 0
    already_done: int = 0
    failed: dict[str, str] = field(default_factory=dict)
    rows: int = 0
    skipped: int = 0
    seconds: float = 0.0
    waited_for_data: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)
    tried: list[dict[str, Any]] = field(default_factory=list)
    removed: Counter[str] = field(default_factory=Counter)
    remaining: str | None = None


class JobError(StreamShardsError):
    """Some shards were broken. All others are done, as `summary` tells."""

    def __init__(self, summary: Summary) -> None:
        super().__init__(summary)
        self.summary = summary

    def __str__(self) -> str:
        lines = [printable(f"{url}: {reason}") for url, reason in self.summary.failed.items()]
        return "\n  ".join([f"{len(lines)} shards failed; a rerun tries them again:", *lines])
