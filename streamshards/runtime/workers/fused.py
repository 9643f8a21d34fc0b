"""Neighbouring per-item stages, fused into one function of a chunk."""

import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from ...contracts.item import Chunk
from ...contracts.stats import StageStats
from ...contracts.transform import StageContext, Transform
from ...core.errors import SampleError
from ...transforms.batching.stacking import Stack
from ...transforms.image.decode import DecodeImage

Timings: TypeAlias = list[tuple[int, float]]  # items and seconds, for each stage


@dataclass
class FusedStages:
    """`batched` tells whether it is given batches, or the groups that they are made of."""

    batched: bool
    on_device: bool
    devices: Mapping[str, torch.device]
    stages: list[tuple[Transform, int, StageStats]] = field(default_factory=list)
    feeds_stacking: bool = False  # nothing but the default collate will see its samples

    @property
    def runs_user_code(self) -> bool:
        return any(stage.runs_user_code for stage, _, _ in self.stages)

    @property
    def only_stacks(self) -> bool:
        return not self.runs_user_code and all(
            isinstance(stage, Stack) or stage.target for stage, _, _ in self.stages
        )

    @property
    def decodes_on_device(self) -> bool:
        return self.on_device and isinstance(self.stages[0][0], DecodeImage)

    @functools.cached_property
    def items_at_once(self) -> int:
        return max(stage.items_at_once for stage, _, _ in self.stages)

    @functools.cached_property
    def _rows_from(self) -> int:
        """The first stage whose tensors only the default collate will look at."""
        first = len(self.stages)
        while self.feeds_stacking and first and self.stages[first - 1][0].handles_rows:
            first -= 1
        return first

    def run(self, chunk: Chunk, seed_globals: bool = False) -> Timings:
        timings = []
        for index, (stage, number, _) in enumerate(self.stages):
            chunk = [item for item in chunk if item.value is not None]
            start = time.perf_counter()
            if chunk:
                rows = index >= self._rows_from
                stage.run(
                    chunk, StageContext(number, self.batched, self.devices, seed_globals, rows)
                )
            timings.append((len(chunk), time.perf_counter() - start))
        return timings

    def clear_errors_of_dropped(self, chunk: Chunk) -> None:
        for item in chunk:
            is_bad = type(item.error) is SampleError
            if is_bad and any(stage.would_drop(item) for stage, _, _ in self.stages):
                item.error = None

    def record(self, timings: Timings) -> None:
        for (_, _, stats), (items, seconds) in zip(self.stages, timings):
            stats.items += items
            stats.seconds += seconds
