"""A loader's machinery: the tree of nodes, its workers, and the stream that is open."""

import functools
import math
import numbers
import os
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

from ..core.errors import ConfigError, check_choice, check_int
from ..core.node import StreamContext, unknown_length
from ..core.position import State
from ..distributed.ranks import Ranks, find_ranks
from ..distributed.step_sync import StepSync
from ..operators.flow import Shuffle
from ..sources.manifest.manifests import Manifest
from ..sources.tar.shards import Shards
from ..transforms.cuda_streams import SideStream
from .epoch_run import Delivery, Feed
from .planner import Planner
from .policy import MODES, Policy
from .prefetch import Prefetch
from .recipe import Recipe
from .state import Progress
from .stats import Stats
from .threads import share_of_cores
from .worker_pool import WorkerPool


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `pipeline.loader`, and the place of a DataLoader's worker."""

    seed: int = 0
    workers: int | None = None
    processes: int = 0
    prefetch: int = 2
    rank: int | None = None
    world_size: int | None = None
    group: Any = None
    even: str = "auto"
    epoch_samples: int | None = None
    on_error: str = "raise"
    max_skipped: float = 0.1
    progress: bool = False
    worker: int = 0
    num_workers: int = 1

    def __post_init__(self) -> None:
        optional = {"workers": 0, "rank": 0, "world_size": 1, "epoch_samples": 1}
        for name, least in {"seed": -(1 << 63), "processes": 0, "prefetch": 0, **optional}.items():
            if getattr(self, name) is not None or name not in optional:
                # As plain ints, since a NumPy integer would hash and save differently.
                object.__setattr__(self, name, check_int(name, getattr(self, name), least))
        check_choice("even", self.even, "auto", "pad", "off")
        check_choice("on_error", self.on_error, *MODES)
        if not isinstance(self.max_skipped, numbers.Real) or not 0 <= self.max_skipped <= 1:
            raise ConfigError(f"max_skipped must be a share from 0 to 1, not {self.max_skipped!r}")
        if self.workers == 0 and self.processes:
            raise ConfigError(
                "workers=0 keeps all in the caller's thread, so it takes no processes="
            )
        if self.rank is not None and self.world_size is not None:
            find_ranks(self.rank, self.world_size, None)


class Engine:
    def __init__(self, recipe: Recipe, options: Options) -> None:
        self._recipe, self._options = recipe, options
        self.stats = Stats()
        self.policy = Policy(options.on_error, options.max_skipped, self.stats)
        workers = share_of_cores() if options.workers is None else options.workers
        self._executor = WorkerPool(workers, options.processes, self.stats)
        self.node = Planner(self._executor).build(recipe, options.epoch_samples)
        self._feed: Feed | None = None
        self._fillers: Feed | None = None
        self._agreement: StepSync | None = None
        self._copies: Any = None
        self._owner = os.getpid()

    @functools.cached_property
    def ranks(self) -> Ranks:
        """Found at first use, since frameworks make their process group late."""
        return find_ranks(self._options.rank, self._options.world_size, self._options.group)

    @functools.cached_property
    def pads(self) -> bool:
        even, grouped = self._options.even, self.ranks.group is not None
        if even == "pad" and not grouped and self.ranks.world_size > 1:
            raise ConfigError(
                'even="pad" needs a process group: start one, and omit rank= or add group='
            )
        return even == "pad" or (even == "auto" and grouped and self._recipe.has(Shuffle))

    def context(self, epoch: int) -> StreamContext:
        return StreamContext(
            rank=self.ranks.rank,
            world_size=self.ranks.world_size,
            seed=self._options.seed,
            epoch=epoch,
            worker=self._options.worker,
            num_workers=self._options.num_workers,
            skipping=bool(self.policy.skippable),
        )

    def length(self, epoch: int) -> int:
        context = self.context(epoch)
        ranks = range(context.world_size) if self.pads else [context.rank]
        if self.pads and any(
            getattr(each, "presplit", False) for each in self._recipe.all_sources()
        ):
            raise unknown_length("other ranks' presplit sources may be longer, and this one pads")
        length = max(self.node.length(replace(context, rank=rank)) for rank in ranks)
        if length == math.inf:
            raise unknown_length("the stream is endless")
        return int(length)

    def start(self, progress: Progress, by_shard: bool = False) -> Feed:
        self.stats.time_pass(running=True)
        if self._feed is None:
            self._executor.prepare(self._recipe.targets)
            pad = not by_shard and self.pads
            context = replace(self.context(progress.epoch), pad=pad, by_shard=by_shard)
            self._feed = self._open(context, progress.position.dump())
        return self._feed

    def values(self, delivery: Delivery) -> Generator[Any, None, None]:
        epoch = delivery.progress.epoch
        if self.pads and self.ranks.world_size > 1:
            self._agreement = self._agree(epoch)
        values = delivery.values(self.start(delivery.progress))
        if not self.pads:
            return values

        def open_fillers(own: bool) -> Feed:
            context = replace(self.context(epoch), pad=True, filler=True, skipping=True)
            self._fillers = self._open(
                context if own else replace(context, rank=0, world_size=1), None
            )
            return self._fillers

        return delivery.evened(values, self._agreement, open_fillers)

    def stop(self, keep_stream: bool = False) -> None:
        self.stats.time_pass(running=False)
        agreement, self._agreement = self._agreement, None
        if agreement:
            agreement.leave()
        for feed in (self._fillers, None if keep_stream else self._feed):
            if feed:
                feed.close()
        self._fillers, self._feed = None, self._feed if keep_stream else None

    def close(self) -> None:
        if os.getpid() == self._owner:  # and not a forked child that drops its copy
            self.stop()
            self._executor.close()

    def _open(self, context: StreamContext, state: State) -> Feed:
        depth = self._options.prefetch if self._executor.workers else 0
        gpu = next((each for each in self._executor.devices.values() if each.type == "cuda"), None)
        if depth and gpu is not None and (self._copies is None or self._copies.device != gpu):
            self._copies = SideStream(gpu)
        return Feed(Prefetch(self.node, context, state, depth, self._copies, self.stats))

    def _agree(self, epoch: int) -> StepSync:
        chain = ".".join(stage.name for stage in self._recipe.all_stages())
        split = "its own split"
        if all(isinstance(source, Shards | Manifest) for source in self._recipe.all_sources()):
            split = f"seed {self._options.seed}, epoch {epoch} and {self._sizes()}"
        return StepSync.of_group(self.ranks.group, chain, split)

    def _sizes(self) -> str:
        """Not the URLs themselves, which may differ from machine to machine."""
        return ", ".join(
            f"{len(source.urls)} shards" if isinstance(source, Shards) else f"{len(source)} rows"
            for source in self._recipe.all_sources()
            if isinstance(source, Shards | Manifest)
        )
