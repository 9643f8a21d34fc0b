"""The object that runs a recipe, and owns all that changes."""

import contextlib
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from tqdm.auto import tqdm

from ..contracts.position import State, StoredPosition
from ..contracts.recipe import Recipe
from ..core.errors import ConfigError, Skip, StateError, check_int
from ..distributed.devices import device_for_objects
from ..operators.compose import CANNOT_RESUME, Compose
from ..operators.repeat import Repeat
from ..operators.shuffle import Shuffle
from ..runtime.engine import Engine
from ..runtime.epoch_run import EpochRun, Shard
from ..runtime.options import Options
from ..runtime.state import LaneProgress, Progress, dump_state, load_state


class Loader:
    """Runs a pipeline. Made by `pipeline.loader()`; use it in a `with` block, or `close` it.

    The order depends on the data, the recipe, the seed, the epoch, the rank, the world size
    and the lanes, and on nothing else. Each whole pass moves the epoch on. A new `iter()` cancels
    the last and starts the epoch again, except right after `load_state_dict`.
    """

    def __init__(self, recipe: Recipe, options: Options) -> None:
        self._recipe, self._options = recipe, options
        self._engine = Engine(recipe, options)
        self._progress = Progress(0)
        # Under `epoch_samples`: each lane's latest known place from which to reach the epoch.
        self._anchor: list[State] = []
        self._by_shard = False
        weakref.finalize(self, self._engine.close)

    @property
    def epoch(self) -> int:
        return self._progress.epoch

    @property
    def rank(self) -> int:
        return self._engine.ranks.rank

    @property
    def world_size(self) -> int:
        return self._engine.ranks.world_size

    @property
    def skipped(self) -> list[Skip]:
        """The latest 1,000 samples and shards left out. `stats()` has the totals."""
        return list(self._engine.policy.records)

    def stats(self) -> dict[str, Any]:
        """Totals over all passes, and each stage's items, time and queue waits."""
        return self._engine.stats.snapshot()

    def __iter__(self) -> Iterator[Any]:
        return self._whole_epoch(self._new_run(by_shard=False).values(), self._options.progress)

    def by_shard(self) -> Iterator[tuple[Shard, Iterator[Any]]]:
        """Yields `(shard, batches)` for each whole shard of this rank, empty ones too.

            for shard, batches in loader.by_shard():
                results = [model(batch) for batch in batches]
                if shard.complete:
                    save(shard.url, results)

        It raises if the pipeline shuffles or repeats, and it has no saved state.
        """
        recipe, urls = self._recipe, self._recipe.origin.urls
        for_training = self._options.epoch_samples or self._options.lanes
        if not urls or recipe.has(Shuffle) or recipe.has(Repeat) or for_training:
            raise ConfigError(
                "by_shard() needs ss.shards or ss.source, with no shuffle, repeat, epoch_samples "
                "or lanes"
            )
        if self._progress.restored:
            raise StateError("by_shard() cannot resume from a state; pass the shards that are left")
        mine = [urls[n] for n in self._engine.contexts(self.epoch)[0].whole_parts(len(urls))]
        shown = tqdm(mine, unit="shard") if self._options.progress else mine
        return self._whole_epoch(self._new_run(by_shard=True).by_shard(shown), bar=False)

    def __len__(self) -> int:
        """The exact number of steps of a whole epoch on this rank, or a TypeError."""
        return self._engine.length(self.epoch)

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Moves to the start of another epoch. Naming the current one changes nothing."""
        epoch = check_int("epoch", epoch, 0)
        if epoch != self.epoch:
            self._engine.cancel()
            self._anchor = self._here() if epoch > self.epoch else []
            if epoch < self._engine.first_epoch:
                self._engine.first_epoch = 0
            self._start_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Small JSON that says what this rank has delivered, whatever it has prefetched."""
        self._check_resumable()
        if self._by_shard:
            raise StateError("a by_shard() pass has no state; its finished outputs are the state")
        engine = self._engine
        engine.check_layout(self._progress)
        contexts, with_lanes = engine.contexts(self.epoch), bool(self._options.lanes)
        return dump_state(self._progress, engine.node, contexts, engine.identities(), with_lanes)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Takes this rank's state, or the list of all ranks' states from any world size.

        The next pass delivers the rest of the epoch. What cannot be resumed rightly raises
        StateError: another rank's state, another seed, an incomplete list, or another shard list
        in the middle of an epoch.
        """
        self._check_resumable()
        engine = self._engine
        data = engine.identities(anew=True)
        progress, context = load_state(
            state, engine.node, engine.contexts(self.epoch), data, self._options.moved
        )
        engine.cancel()
        engine.first_order, engine.first_epoch = context.first_order, context.first_epoch
        self._progress, self._by_shard = progress, False
        progress.layout = self.rank, self.world_size
        begun = any(lane.seen or lane.deal for lane in progress.lanes.values())
        self._anchor = [] if begun else self._here()

    def close(self) -> None:
        """Stops all threads, commands and children. The state and the counters stay readable."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_resumable(self) -> None:
        if self._recipe.has(Compose):
            raise StateError(CANNOT_RESUME)

    def _here(self) -> list[State]:
        """Where a later epoch can go on from. Only epochs cut from one stream do."""
        continues = self._options.epoch_samples and not self._recipe.has(Compose)
        return [lane.position.dump() for lane in self._progress.lanes.values()] if continues else []

    def _start_epoch(self, epoch: int) -> None:
        layout = self._progress.layout if any(self._anchor) else None
        self._progress = Progress(epoch, (LaneProgress(StoredPosition(at)) for at in self._anchor))
        self._progress.layout = layout

    def _new_run(self, by_shard: bool) -> EpochRun:
        if not self._progress.restored:
            self._start_epoch(self.epoch)
        self._by_shard = by_shard
        return EpochRun(self._engine, self._progress)

    def _whole_epoch(self, values: Generator[Any, None, None], bar: bool) -> Iterator[Any]:
        with contextlib.closing(values):
            yield from self._with_bar(values) if bar else values
        self._anchor, self._by_shard = self._here(), False
        self._start_epoch(self.epoch + 1)

    def _with_bar(self, values: Iterator[Any]) -> Iterator[Any]:
        total = None
        with contextlib.suppress(TypeError):
            total = len(self)
        return iter(tqdm(values, f"epoch {self.epoch}", total, disable=self.rank > 0))


def gather_states(loader: Loader, state: dict[str, Any] | None = None) -> list[dict[str, Any]]:
    """The states of all ranks, for `load_state_dict` on any world size.

    This is a collective: every rank of the loader's group must call it, at the same step.
    `state` is one that this rank took earlier, for loops that fetch ahead of what they train on.
    """
    state, ranks = state or loader.state_dict(), loader._engine.ranks
    if ranks.world_size == 1:
        return [state]
    if ranks.group is None:
        raise ConfigError("these ranks have no process group; collect each state_dict() yourself")
    states: list[Any] = [None] * torch.distributed.get_world_size(ranks.group)
    with device_for_objects(ranks.group, loader._engine.pool.devices.values()):
        torch.distributed.all_gather_object(states, state, ranks.group)
    return states
