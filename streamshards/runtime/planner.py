"""Folds a recipe into a tree of nodes."""

import functools
import itertools

from ..core.members import Need
from ..core.node import Node
from ..core.operation import Operation
from ..core.recipe import Reading, Recipe
from ..core.transform import Transform
from ..distributed.devices import is_accelerator
from ..operators.epochs import with_epochs_cut
from ..operators.shuffle import Shuffle
from ..sources.meter import SourceMeter
from .fused import FusedStages
from .worker_pool import FusedNode, WorkerPool


class Planner:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool, self._stats = pool, pool.stats
        self._numbers = itertools.count()

    def build(
        self,
        recipe: Recipe,
        epoch_samples: int | None = None,
        shuffle: Shuffle | None = None,
        later: tuple[Operation, ...] = (),
    ) -> Node:
        """A part of a mix inherits its `shuffle`, and serves the needs of its `later` stages."""
        shuffle = next((each for each in recipe.stages if isinstance(each, Shuffle)), shuffle)
        node = self._origin(recipe, shuffle, recipe.stages + later)
        stages = functools.reduce(
            lambda before, stage: stage.joined_to(before, recipe),
            recipe.origin.with_own_stages(list(recipe.stages)),
            list[Operation](),
        )
        if epoch_samples:
            stages = with_epochs_cut(stages, recipe, epoch_samples)
        batched, on_device = Recipe(recipe.origin).is_batched, False
        fused: FusedStages | None = None
        for stage in stages:
            if not isinstance(stage, Transform):
                if fused:
                    fused.feeds_stacking = stage.takes_rows
                node, fused = stage.node(node, self._stats), None
                batched |= stage.makes_batches
                continue
            if not on_device and stage.target and is_accelerator(stage.target):
                fused, on_device = None, True
            if fused is None:
                fused = FusedStages(batched, on_device, self._pool.devices)
                node = FusedNode(node, fused, self._pool)
            # Only stages that can draw are numbered, so adding another kind changes no draw.
            number = next(self._numbers) if stage.is_random or stage.runs_user_code else -1
            fused.stages.append((stage, number, self._stats.add_stage(stage.name)))
        return node

    def _origin(
        self, recipe: Recipe, shuffle: Shuffle | None, stages: tuple[Operation, ...]
    ) -> Node:
        branches = [self.build(branch, None, shuffle, stages) for branch in recipe.origin.branches]
        buffer, open_parts = (shuffle.buffer, shuffle.open_shards) if shuffle else (0, 1)
        node = recipe.origin.node(Reading(buffer, open_parts, _needs(stages), branches))
        return node if branches else SourceMeter(node, self._stats.add_stage("read"))


def _needs(stages: tuple[Operation, ...]) -> tuple[Need, ...]:
    """What the stages look for among a tar's members, and not among the fields of other stages."""
    needs: list[Need] = []
    made: set[str] = set()
    unknown_made = False
    for stage in stages:
        for need in stage.needs():
            # A user's function may add any one field, but hardly the image or text members.
            if made.isdisjoint(need.fields) and (need.usual or not unknown_made):
                needs.append(need)
        makes = stage.makes()
        unknown_made |= makes is None
        made.update(makes or ())
    return tuple(dict.fromkeys(needs))
