"""Cuts an endless stream into epochs of a fixed number of samples."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..contracts.address import Address
from ..contracts.item import Chunk, Item, boundary
from ..contracts.node import Chunks, Node, StreamContext, Wrapper, inner_state, opened
from ..contracts.position import NestedPosition, Position, State, StoredPosition
from ..contracts.recipe import Recipe, Stage
from ..contracts.stats import Stats
from ..core.errors import ConfigError, DataError
from .batch import Batch
from .repeat import RefillNode, RepeatNode

log = logging.getLogger("streamshards")


@dataclass(frozen=True, repr=False)
class CutEpochs(Stage):
    """`following` is the stage that it feeds. `each` is the samples in an item, if it is known."""

    name = "epoch_samples"
    samples: int
    following: Stage | None
    each: int | None

    def node(self, upstream: Node, stats: Stats) -> Node:
        return EpochNode(RepeatNode(upstream, None), self.samples, self.each)

    @property
    def takes_rows(self) -> bool:
        return self.following is not None and self.following.takes_rows


@dataclass(frozen=True, repr=False)
class Refill(Stage):
    name = "refill"
    following: Stage

    def node(self, upstream: Node, stats: Stats) -> Node:
        return RefillNode(upstream, None)

    @property
    def takes_rows(self) -> bool:
        return self.following.takes_rows


def with_epochs_cut(stages: list[Stage], recipe: Recipe, samples: int) -> list[Stage]:
    """Epochs are cut before the first stage that holds items, so that none is held across them."""
    before, after = _at_first_holder(stages)
    for stage in after:
        if stage.sets_length:
            raise ConfigError(f"with epoch_samples, put {stage.name}() before {after[0].name}()")
    each = _samples_in_an_item(Recipe(recipe.origin, tuple(before)))
    return [*before, CutEpochs(samples, next(iter(after), None), each), *after]


def with_refill(stages: list[Stage]) -> list[Stage]:
    """A part of an endless mix starts again before it is batched, so that no batch is short."""
    before, after = _at_first_holder(stages)
    if not after or any(stage.sets_length for stage in after):
        return stages
    return [*before, Refill(after[0]), *after]


def _at_first_holder(stages: list[Stage]) -> tuple[list[Stage], list[Stage]]:
    before = list(itertools.takewhile(lambda stage: not stage.holds_items, stages))
    return before, stages[len(before) :]


def _samples_in_an_item(recipe: Recipe) -> int | None:
    """Beyond single samples, it is known for a mix whose parts have plain batches of one size."""
    if not any(stage.holds_items for stage in recipe.all_stages()):
        return 1
    sizes: set[int | None] = set()
    for branch in recipe.origin.branches:
        first, *later = _at_first_holder(list(branch.all_stages()))[1] or [Stage()]
        plain = recipe.origin.refills and all(
            stage.per_sample and not stage.splits_samples for stage in [*later, *recipe.stages]
        )
        sizes.add(first.size if plain and isinstance(first, Batch) and not first.cost else None)
    return sizes.pop() if len(sizes) == 1 else None


class EpochNode(Wrapper):
    """Each epoch goes on where the last one ended, and is followed by a boundary.

    Where an item has several samples, the epoch ends with the one that fills it.
    """

    def __init__(self, upstream: Node, samples: int, each: int | None) -> None:
        super().__init__(upstream)
        self._samples, self._each = samples, each

    def open(self, context: StreamContext, state: State) -> Chunks:
        quota = _share(self._samples, context)
        if not quota and not context.filler:
            raise ConfigError(f"epoch_samples={self._samples} leaves rank {context.rank} nothing")
        if context.filler:
            with opened(self.upstream, _of_input(context), None) as chunks:
                yield from chunks
            return
        epoch, (behind, left) = context.epoch, _standing(state, quota, context)
        if behind:
            log.warning(
                "reading past %d samples to reach epoch %d; load_state_dict gets there at once",
                behind,
                epoch,
            )
        inner: Position = StoredPosition(inner_state(state))

        def close_epoch(out: Chunk) -> None:
            nonlocal epoch, left
            epoch, left = epoch + 1, quota
            out.append(boundary(NestedPosition({"epoch": epoch, "left": left}, (inner,))))

        out: Chunk = []
        if not left and not behind:
            close_epoch(out)
        with opened(self.upstream, _of_input(context), inner_state(state)) as chunks:
            for chunk in chunks:
                for item in chunk:
                    inner = inner if item.position is None else item.position
                    count = 0 if item.value is None else 1 if self._each == 1 else item.count
                    if behind:
                        behind = max(behind - count, (behind - 1) // quota * quota)
                        _pass_over(item, inner, context)
                    else:
                        left = max(left - count, 0)
                        if item.position is not None:
                            item.position = NestedPosition({"epoch": epoch, "left": left}, (inner,))
                        out.append(item)
                    if not left and not behind:
                        close_epoch(out)
                yield out
                out = []
        if not context.pad:
            raise ConfigError(f"rank {context.rank} has no samples to fill epoch_samples with")
        while True:
            close_epoch(out)
            yield out
            out = []

    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        return self.upstream.fetch(_of_input(context), addresses)

    def length(self, context: StreamContext) -> float:
        if self._each is None:
            raise TypeError("the length is not known: the items of the mix differ in their samples")
        return -(-_share(self._samples, context) // self._each)

    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        quotas = (len(range(rank, self._samples, len(states))) for rank in range(len(states)))
        standings = [_standing(*each, context) for each in zip(states, quotas)]
        behind, left = (_share(sum(column), context) for column in zip(*standings))
        inner = self.upstream.rescale(list(map(inner_state, states)), _of_input(context))
        return {"epoch": context.epoch, "left": left, "behind": behind, "inner": [inner]}

    def signature(self) -> Any:
        return {"epoch_samples": self._samples, "of": self.upstream.signature()}


def _standing(state: State, quota: int, context: StreamContext) -> tuple[int, int]:
    """How many samples of earlier epochs are to be passed over, and how many this one lacks."""
    state = state or {"epoch": context.first_epoch, "left": quota}
    behind, later = state.get("behind", 0), context.epoch - state["epoch"]
    if later > 0:
        return behind + state["left"] + (later - 1) * quota, quota
    return behind, 0 if later else state["left"]


def _pass_over(item: Item, position: Position, context: StreamContext) -> None:
    if item.error and not (context.skipping and isinstance(item.error, DataError)):
        raise item.error
    position.settle()


def _of_input(context: StreamContext) -> StreamContext:
    return replace(context, epoch=context.first_epoch, endless=True)


def _share(samples: int, context: StreamContext) -> int:
    return len(range(context.rank, samples, context.world_size))
