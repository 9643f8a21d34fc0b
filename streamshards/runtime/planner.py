"""Folds a recipe into a tree of nodes."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ..contracts.node import Node
from ..contracts.recipe import Reading, Recipe, Stage
from ..contracts.stats import PartStats
from ..contracts.transform import Transform
from ..core.members import Need
from ..core.seeds import stable_hash
from ..distributed.devices import is_accelerator
from ..operators.endless import EndlessGuard
from ..operators.epochs import with_epochs_cut, with_refill
from ..operators.repeat import Repeat
from ..operators.shuffle import Shuffle
from ..sources.meter import PassCounter, SourceMeter
from .workers.fused import FusedStages, Step
from .workers.pool import FusedNode, WorkerPool


class _Enclosing(NamedTuple):
    """What a part of a mix has from the recipe around it. It serves the needs of `later`."""

    numbers: Iterator[int]
    label: str = ""
    shuffle: Shuffle | None = None
    later: tuple[Stage, ...] = ()
    endless: bool = False


class Planner:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool, self._stats = pool, pool.stats
        self._repeats = False

    def build(self, recipe: Recipe, epoch_samples: int | None) -> Node:
        around = _Enclosing(itertools.count(), endless=bool(epoch_samples))
        self._repeats = around.endless or recipe.has(Repeat)
        return self._fold(recipe, around, epoch_samples)

    def _fold(self, recipe: Recipe, around: _Enclosing, epoch_samples: int | None = None) -> Node:
        node = self._origin(recipe, around)
        stages = functools.reduce(
            lambda before, stage: stage.joined_to(before, recipe),
            recipe.origin.with_own_stages(list(recipe.stages), around.later),
            list[Stage](),
        )
        if epoch_samples:
            stages = with_epochs_cut(stages, recipe, epoch_samples)
        elif around.endless:
            stages = with_refill(stages)
        batched, on_device = Recipe(recipe.origin).is_batched, False
        fused: FusedStages | None = None
        for stage in stages:
            if not isinstance(stage, Transform):
                if fused:
                    fused.feeds_stacking = stage.takes_rows
                node, fused = stage.node(self._guarded(node), self._stats), None
                if on_device:
                    node.chunk_items = 1
                batched |= stage.makes_batches
                continue
            if not on_device and stage.target and is_accelerator(stage.target):
                fused, on_device = None, True
            if fused is None:
                fused = FusedStages(batched, on_device, self._pool.devices)
                node = FusedNode(node, fused, self._pool)
            # Only stages that can draw are numbered, so adding another kind changes no draw.
            number = next(around.numbers) if stage.is_random or stage.runs_user_code else -1
            fused.stages.append(Step(stage, number, self._stats))
        return self._guarded(node)

    def _guarded(self, node: Node) -> Node:
        return EndlessGuard(node) if self._repeats else node

    def _origin(self, recipe: Recipe, around: _Enclosing) -> Node:
        origin, stages = recipe.origin, recipe.stages + around.later
        shuffle = next(
            (each for each in recipe.stages if isinstance(each, Shuffle)), around.shuffle
        )
        branches = []
        for label, branch in origin.labelled_branches(around.label):
            # A named part numbers its own stages, so that no other's coming or going moves a draw.
            numbers = itertools.count(stable_hash(label) >> 1) if origin.names else around.numbers
            inside = _Enclosing(numbers, label, shuffle, stages, around.endless and origin.refills)
            self._stats.parts[label] = stats = PartStats()
            branches.append((self._fold(branch, inside), stats))
        buffer, open_parts = (shuffle.buffer, shuffle.open_shards) if shuffle else (0, 1)
        node = origin.node(Reading(buffer, open_parts, _needs(stages), branches))
        if not branches:
            node = SourceMeter(node, self._stats.add_stage("read"))
        return PassCounter(node, self._stats.parts[around.label]) if around.label else node


def _needs(stages: tuple[Stage, ...]) -> tuple[Need, ...]:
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
