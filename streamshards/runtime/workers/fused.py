"""Neighbouring per-item stages, fused into one function of a chunk."""

import functools
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch

from ...contracts.item import Chunk
from ...contracts.stats import Stats
from ...contracts.transform import StageContext, Transform
from ...core.errors import SampleError
from ...core.stage_draws import StageDraws
from ...transforms.batching.stacking import Stack
from ...transforms.image.decode import DecodeImage

# So many in a row are worth a warning before the pass has ended.
_MANY_FORGOTTEN = 10_000


class Timing(NamedTuple):
    items: int
    seconds: float
    forgotten: int  # see `Transform.forgotten`
    failed: int


Timings: TypeAlias = list[Timing]  # for each stage


class Step:
    """A stage as it runs in one loader. `number` seeds its draws."""

    def __init__(self, stage: Transform, number: int, stats: Stats) -> None:
        self.stage, self.number, self.stats = stage, number, stats.add_stage(stage.name)
        self.label = stage.label_in(stats) if stage.drops else None
        self.draws = StageDraws(stage.name) if stage.runs_user_code else None
        self._forgotten: int | None = 0  # None once it has kept an item, or has been warned of

    def record(self, timing: Timing) -> None:
        self.stats.items += timing.items
        self.stats.seconds += timing.seconds
        if self.draws:
            self.draws.warn()
        if timing.forgotten + timing.failed < timing.items or self._forgotten is None:
            self._forgotten = None
        else:
            self._forgotten += timing.forgotten
            self.warn_if_nothing_is_kept(_MANY_FORGOTTEN)

    def warn_if_nothing_is_kept(self, least: int = 1) -> None:
        if (count := self._forgotten or 0) >= least:
            self._forgotten = None
            warnings.warn(
                f"{self.stage.name}() has dropped all {count} items that it was given, since its "
                "function gave nothing for each. Does it lack a return?",
                stacklevel=1,
            )


@dataclass
class FusedStages:
    """`batched` tells whether it is given batches, or the groups that they are made of."""

    batched: bool
    on_device: bool
    devices: Mapping[str, torch.device]
    stages: list[Step] = field(default_factory=list)
    feeds_stacking: bool = False  # nothing but the default collate will see its samples

    @property
    def runs_user_code(self) -> bool:
        return any(step.stage.runs_user_code for step in self.stages)

    @property
    def only_stacks(self) -> bool:
        return not self.runs_user_code and all(
            isinstance(step.stage, Stack) or step.stage.target for step in self.stages
        )

    @property
    def decodes_on_device(self) -> bool:
        return self.on_device and isinstance(self.stages[0].stage, DecodeImage)

    @functools.cached_property
    def items_at_once(self) -> int:
        return max(step.stage.items_at_once for step in self.stages)

    @functools.cached_property
    def _rows_from(self) -> int:
        """The first stage whose tensors only the default collate will look at."""
        first = len(self.stages)
        while self.feeds_stacking and first and self.stages[first - 1].stage.handles_rows:
            first -= 1
        return first

    def run(self, chunk: Chunk, seed_globals: bool = False) -> Timings:
        timings = []
        for index, step in enumerate(self.stages):
            chunk = [item for item in chunk if item.value is not None]
            start, forgotten, failed = time.perf_counter(), 0, 0
            if chunk:
                place = step.number, self.batched, self.devices
                rows = index >= self._rows_from
                step.stage.run(chunk, StageContext(*place, seed_globals, rows, step.draws))
                for item in chunk if step.label else ():
                    if item.value is None:
                        item.removed_by = step.label
                if step.draws:
                    forgotten = step.stage.forgotten(chunk)
                    failed = sum(item.error is not None for item in chunk)
            timings.append(Timing(len(chunk), time.perf_counter() - start, forgotten, failed))
        return timings

    def clear_errors_of_dropped(self, chunk: Chunk) -> None:
        for item in chunk:
            for step in self.stages if type(item.error) is SampleError else ():
                if step.stage.would_drop(item):
                    item.error, item.removed_by = None, step.label
                    break

    def record(self, timings: Timings) -> None:
        for step, timing in zip(self.stages, timings):
            step.record(timing)
