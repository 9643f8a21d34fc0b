"""The object that runs a recipe, and owns all that changes."""

import contextlib
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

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
from .webdataset_names import no_attribute


class Loader:
    """Runs a pipeline. `pipeline.loader()` makes one; use it in a `with` block, or `close` it.

    The order depends on the data, the recipe, the seed, the epoch, the rank, the world size and the
    lanes, and on nothing else. Iterating it gives one epoch, and a whole pass moves `epoch` on. A
    new `iter()` cancels the last and starts the epoch again, except right after `load_state_dict`.

    `len(loader)` is the exact number of steps of an epoch on this rank. It is a `TypeError` where
    it would be a guess: without counts, or after a stage that may drop samples. `epoch_samples`
    gives a length in any case.

    Raises:
        SampleError: While it runs, at a bad sample, unless `on_error` skips it.
        ShardError: While it runs, at a shard that cannot be read to its end.

    Examples:
        >>> with ss.shards("data/").batch(3).loader() as loader:
        ...     len(loader), [len(batch["__key__"]) for batch in loader], loader.epoch
        (3, [3, 3, 2], 1)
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
        """The epoch that is under way, or that the next pass gives."""
        return self._progress.epoch

    @property
    def rank(self) -> int:
        """This process's place among those that the data is split over."""
        return self._engine.ranks.rank

    @property
    def world_size(self) -> int:
        """The number of ranks that the data is split over."""
        return self._engine.ranks.world_size

    @property
    def skipped(self) -> list[Skip]:
        """The latest 1,000 samples and shards left out: `url`, `key`, `stage` and `reason`."""
        return list(self._engine.policy.records)

    def stats(self) -> dict[str, Any]:
        """Counts over all passes of this rank, and where the time went.

        Returns:
            A dict. `delivered`, `filtered`, `dropped` (by `drop_last`), `skipped` and
                `padded_rows` count samples, and `removed` has what each stage filtered out.
                `steps`, `padded_steps`, `skipped_shards` and `workers` count those.
                `consumer_wait` is how many of the `seconds` your loop waited. `stages` has each
                stage's `name`, `items`, `seconds` over all workers, whether it is `parallel`, and
                how long it was `starved` of input or `blocked` by the next. `parts` has the
                `samples`, `share` and `passes` of each part of a mix, a little ahead of your loop.

        Examples:
            >>> loader = ss.shards("data/").batch(4).loader()
            >>> len(list(loader)), loader.stats()["delivered"]
            (2, 8)
        """
        return self._engine.stats.snapshot()

    def __iter__(self) -> Iterator[Any]:
        return self._whole_epoch(self._new_run(by_shard=False).values(), self._options.progress)

    def by_shard(self) -> Iterator[tuple[Shard, Iterator[Any]]]:
        """Yields `(shard, batches)` for each whole shard of this rank, empty ones too.

        `shard` has `url`, `skipped`, `removed` and `complete`, which turns true once `batches` is
        exhausted and the shard was whole. Such a pass has no state; `ss.annotate` is one that
        resumes.

        Raises:
            ConfigError: The pipeline has no shards, or it shuffles, repeats or has lanes.

        Examples:
            >>> for shard, samples in ss.shards("data/00000.tar").loader().by_shard():
            ...     print(len(list(samples)), shard.complete)
            2 True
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
        """Moves to the start of another epoch.

        Args:
            epoch: Naming the current one changes nothing, so a restored position is kept.

        Examples:
            >>> loader = ss.shards("data/").shuffle().loader()
            >>> loader.set_epoch(5)
            >>> len(list(loader)), loader.epoch
            (8, 6)
        """
        epoch = check_int("epoch", epoch, 0)
        if epoch != self.epoch:
            self._engine.cancel()
            self._anchor = self._here() if epoch > self.epoch else []
            if epoch < self._engine.first_epoch:
                self._engine.first_epoch = 0
            self._start_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Small JSON that says what this rank has delivered, whatever it has prefetched.

        With several ranks, save `ss.gather_states(loader)`, which loads on any world size.

        Raises:
            StateError: The pipeline has `compose`, or the pass is that of `by_shard`.

        Examples:
            >>> with ss.shards("data/").loader() as loader:
            ...     first = next(iter(loader))
            ...     len(json.dumps(loader.state_dict())) < 2000
            True
        """
        self._check_resumable()
        if self._by_shard:
            raise StateError("a by_shard() pass has no state; its finished outputs are the state")
        engine = self._engine
        engine.check_layout(self._progress)
        contexts, with_lanes = engine.contexts(self.epoch), bool(self._options.lanes)
        return dump_state(self._progress, engine.node, contexts, engine.identities(), with_lanes)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Makes the next pass deliver the rest of the state's epoch.

        On the same world size it goes on batch for batch. On another, it delivers each sample that
        was left once. It opens no finished shard.

        Args:
            state: This rank's, or the list of all ranks' from any world size.

        Raises:
            StateError: It cannot be resumed rightly: the state is another rank's, the list is not
                complete, or the seed, `epoch_samples` or the data differ.
            FixedLayoutError: The world size differs, and the pipeline has `take`, `stop="first"`, a
                sampler, an iterable, `presplit`, or an operator that is not elastic.

        Examples:
            >>> pipeline = ss.shards("data/").shuffle(100)
            >>> with pipeline.loader(seed=0) as loader:
            ...     first, state = next(iter(loader)), loader.state_dict()
            >>> with pipeline.loader(seed=0) as loader:
            ...     loader.load_state_dict(state)
            ...     len(list(loader))
            7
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
        """Stops all threads, commands and children. The state and the counters stay readable.

        Examples:
            >>> loader = ss.shards("data/").loader()
            >>> first = next(iter(loader))
            >>> loader.close()
            >>> loader.stats()["delivered"]
            1
        """
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    if not TYPE_CHECKING:  # which would otherwise take any name for an attribute

        def __getattr__(self, name: str) -> Any:
            raise no_attribute("'Loader' object", name)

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

    Args:
        loader: This rank's.
        state: One that this rank took earlier, for loops that fetch ahead of what they train on.

    Raises:
        ConfigError: There are several ranks, and they have no process group.

    Examples:
        >>> with ss.shards("data/").loader() as loader:
        ...     torch.save({"loader": ss.gather_states(loader)}, "checkpoint.pt")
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
