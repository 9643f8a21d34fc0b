"""Cuts an endless stream into epochs of a fixed number of samples."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..core.address import Address
from ..core.errors import ConfigError, DataError
from ..core.item import Chunk, Item, boundary
from ..core.node import Chunks, Node, StreamContext, Wrapper, inner_state, opened
from ..core.operation import Operation
from ..core.position import NestedPosition, Position, State, StoredPosition
from ..core.recipe import Recipe
from ..core.stats import Stats
from .repeat import RepeatNode

log = logging.getLogger("streamshards")


@dataclass(frozen=True, repr=False)
class CutEpochs(Operation):
    """`following` is the stage that it feeds."""

    name = "epoch_samples"
    samples: int
    following: Operation | None

    def node(self, upstream: Node, stats: Stats) -> Node:
        return EpochNode(RepeatNode(upstream, None), self.samples)

    @property
    def takes_rows(self) -> bool:
        return self.following is not None and self.following.takes_rows


def with_epochs_cut(stages: list[Operation], recipe: Recipe, samples: int) -> list[Operation]:
    """Epochs are cut before the first stage that holds items, so that none is held across them."""
    for stage in Recipe(recipe.origin).all_stages():
        if stage.holds_items:
            raise ConfigError(
                f"epoch_samples counts samples, so {stage.name} after the mix, not in its parts"
            )
    before = list(itertools.takewhile(lambda stage: not stage.holds_items, stages))
    after = stages[len(before) :]
    for stage in after:
        if stage.sets_length:
            raise ConfigError(f"with epoch_samples, put {stage.name}() before {after[0].name}()")
    return [*before, CutEpochs(samples, next(iter(after), None)), *after]


class EpochNode(Wrapper):
    """Each epoch goes on where the last one ended, and is followed by a boundary."""

    def __init__(self, upstream: Node, samples: int) -> None:
        super().__init__(upstream)
        self._samples = samples

    def open(self, context: StreamContext, state: State) -> Chunks:
        quota = _share(self._samples, context)
        if not quota and not context.filler:
            raise ConfigError(f"epoch_samples={self._samples} leaves rank {context.rank} nothing")
        if context.filler:
            with opened(self.upstream, _of_input(context), None) as chunks:
                yield from chunks
            return
        epoch, left = (state["epoch"], state["left"]) if state else (0, quota)
        if behind := max(0, left + (context.epoch - epoch - 1) * quota) * (context.epoch > epoch):
            log.warning(
                "reading past %d samples to reach epoch %d; load_state_dict gets there at once",
                behind,
                context.epoch,
            )
        inner: Position = StoredPosition(inner_state(state))

        def close_epoch(out: Chunk) -> None:
            nonlocal epoch, left
            epoch, left = epoch + 1, quota
            if epoch > context.epoch:
                out.append(boundary(NestedPosition({"epoch": epoch, "left": left}, (inner,))))

        out: Chunk = []
        if not left:
            close_epoch(out)
        with opened(self.upstream, _of_input(context), inner_state(state)) as chunks:
            for chunk in chunks:
                for item in chunk:
                    left -= item.value is not None
                    if item.position is not None:
                        inner = item.position
                        item.position = NestedPosition({"epoch": epoch, "left": left}, (inner,))
                    if epoch >= context.epoch:
                        out.append(item)
                    elif item.error and not (
                        context.skipping and isinstance(item.error, DataError)
                    ):
                        raise item.error
                    else:
                        inner.settle()
                    if not left:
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
        return _share(self._samples, context)

    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        count = len(states)
        places = [
            (state["epoch"], state["left"])
            if state
            else (0, _share(self._samples, replace(context, rank=rank, world_size=count)))
            for rank, state in enumerate(states)
        ]
        first = min(epoch for epoch, _ in places)
        left = sum(left for epoch, left in places if epoch == first)
        inner = self.upstream.rescale(list(map(inner_state, states)), _of_input(context))
        return {"epoch": first, "left": _share(left, context), "inner": [inner]}

    def signature(self) -> Any:
        return {"epoch_samples": self._samples, "of": self.upstream.signature()}


def _of_input(context: StreamContext) -> StreamContext:
    return replace(context, epoch=0, endless=True)


def _share(samples: int, context: StreamContext) -> int:
    return len(range(context.rank, samples, context.world_size))
