"""What a job returns, or raises."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ...core.errors import StreamShardsError
from ...core.masking import printable


@dataclass
class Summary:
    """What a job returns: this rank's part of this run. `streamshards status` tells of all.

    Attributes:
        rank: This process's.
        world_size: The number of ranks.
        done: Shards that it finished.
        already_done: Shards that it found finished.
        failed: Each broken shard, with the reason.
        rows: Samples in the shards that it finished.
        skipped: Bad samples in those.
        seconds: Without the loading of the model.
        waited_for_data: How many of those it waited for the loader.
        counts: The labels that the function gave in `__count__`.
        tried: Under `limit`, each sample's columns or its `__skipped__`, with its `__key__`.
        removed: How many samples each stage took away.
        remaining: What a job of several phases still lacks. None once it is whole.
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
    """Some shards were broken. All others are done, and a rerun tries the broken ones again.

    Attributes:
        summary: What the job would have returned. Its `failed` has the reasons.
    """

    def __init__(self, summary: Summary) -> None:
        super().__init__(summary)
        self.summary = summary

    def __str__(self) -> str:
        lines = [printable(f"{url}: {reason}") for url, reason in self.summary.failed.items()]
        return "\n  ".join([f"{len(lines)} shards failed; a rerun tries them again:", *lines])
