"""What the passes of one loader share: the tree of nodes, the workers and the counters."""

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace

from ..contracts.node import StreamContext, unknown_length
from ..contracts.recipe import Recipe
from ..contracts.stats import Stats
from ..core.concurrency import CancelScope
from ..core.digests import Identity
from ..core.errors import ConfigError, StateError
from ..distributed.ranks import Ranks, find_ranks
from ..operators.shuffle import Shuffle
from ..transforms.cuda_streams import SideStream
from .lanes import LaneStart
from .options import Options
from .planner import Planner
from .policy import Policy
from .prefetch import Prefetch
from .state import Progress
from .workers.pool import WorkerPool
from .workers.threads import share_of_cores


class Engine:
    def __init__(self, recipe: Recipe, options: Options) -> None:
        self.recipe, self.options = recipe, options
        self.stats = Stats()
        self.policy = Policy(options.on_error, options.max_skipped, self.stats)
        workers = share_of_cores(1) if options.workers is None else options.workers
        self.pool = WorkerPool(workers, options.processes, self.stats)
        self.node = Planner(self.pool).build(recipe, options.epoch_samples)
        self.running = CancelScope()
        # Under `epoch_samples` a whole pass leaves its stream open for the next.
        self.kept_stream: Prefetch | None = None
        self._copies: SideStream | None = None
        self.first_order, self.first_epoch = False, 0  # see `StreamContext`
        self._ranks: Ranks | None = None
        self._identities: dict[str, Identity] | None = None
        self._owner = os.getpid()
        if options.lanes:
            self.contexts(0)  # refuses lanes that do not fit

    @property
    def ranks(self) -> Ranks:
        """Looked for again until there is a process group, since frameworks make theirs late."""
        if self._ranks is None or self._ranks.group is None:
            self._ranks = find_ranks(self.options.rank, self.options.world_size, self.options.group)
        return self._ranks

    @property
    def all_lanes(self) -> int:
        """Of all ranks. Without `lanes`, each rank is one."""
        return self.options.lanes or self.ranks.world_size

    @property
    def parts_a_lane(self) -> int:
        parts = sum(len(origin.urls) for origin in self.recipe.all_origins())
        return -(-parts // self.all_lanes)

    def workers(self) -> int:
        wanted = self.options.workers
        return share_of_cores(self.ranks.world_size) if wanted is None else wanted

    def identities(self, anew: bool = False) -> dict[str, Identity]:
        """Those of the data as the latest pass found it."""
        if anew or self._identities is None:
            origins = self.recipe.labelled_origins()
            self._identities = {label: origin.identity() for label, origin in origins}
        return self._identities

    def begin(self, progress: Progress) -> None:
        self.check_layout(progress)
        progress.layout = self.ranks.rank, self.ranks.world_size
        self.identities(anew=True)

    def check_layout(self, progress: Progress) -> None:
        if progress.layout not in (None, (self.ranks.rank, self.ranks.world_size)):
            raise StateError(
                f"the loader's position is that of rank and world size {progress.layout}, from "
                "before the process group was made; call init_process_group first"
            )

    @property
    def pads(self) -> bool:
        even, grouped = self.options.even, self.ranks.group is not None
        if even == "pad" and not grouped and self.ranks.world_size > 1:
            raise ConfigError(
                'even="pad" needs a process group: start one, and omit rank= or add group='
            )
        can_agree = grouped or (bool(self.options.lanes) and self.ranks.world_size == 1)
        return even == "pad" or (even == "auto" and can_agree and self.recipe.shuffles)

    def warn_of_fixed_shares(self) -> None:
        repeats = self.options.epoch_samples and self.all_lanes > 1
        has_shards = any(len(origin.urls) > 1 for origin in self.recipe.all_origins())
        if repeats and has_shards and not self.recipe.has(Shuffle):
            warnings.warn(
                "under epoch_samples with no shuffle(), each rank repeats the same shards, so "
                "the samples of small shards come more often than those of large ones",
                stacklevel=1,
            )

    def contexts(self, epoch: int) -> list[StreamContext]:
        """Those of this rank's lanes. The nodes take each lane for a rank."""
        (rank, world_size, _), lanes = self.ranks, self.all_lanes
        if lanes % world_size:
            raise ConfigError(
                f"lanes={lanes} cannot be dealt equally to {world_size} ranks; choose a multiple "
                "of every world size that the run will have"
            )
        origins = self.recipe.all_origins()
        if lanes > world_size and any(each.presplit or each.owns_order for each in origins):
            raise ConfigError(
                "a sampler or a presplit source gives a rank's samples, so it cannot be dealt to "
                "lanes; leave the split to the loader, or omit lanes="
            )
        first = StreamContext(
            rank=rank,
            world_size=lanes,
            seed=self.options.seed,
            epoch=epoch,
            worker=self.options.worker,
            num_workers=self.options.num_workers,
            skipping=bool(self.policy.skippable),
            first_order=self.first_order,
            first_epoch=self.first_epoch,
            checking=self.options.checking,
        )
        others = range(rank + world_size, lanes, world_size)
        return [first, *(replace(first, rank=lane, first_lane=False) for lane in others)]

    def length(self, epoch: int) -> int:
        own = self.contexts(epoch)
        if self.pads and any(origin.presplit for origin in self.recipe.all_origins()):
            raise unknown_length("other ranks' presplit sources may be longer, and this one pads")
        if self.pads:
            everyone = (replace(own[0], rank=lane) for lane in range(self.all_lanes))
            length = len(own) * max(map(self.node.length, everyone))
        else:
            length = sum(map(self.node.length, own))
        if length == math.inf:
            raise unknown_length("the stream is endless")
        return int(length)

    def open_stream(self, starts: Sequence[LaneStart], prefetches: bool = True) -> Prefetch:
        depth = self.options.prefetch if self.pool.workers and prefetches else 0
        if depth > 1 and self.pool.has_bulky_stage:  # whose results wait in the pool as well
            depth -= 1
        if any(each.type in ("mps", "xpu") for each in self.pool.devices.values()):
            depth = 0  # there is no side stream for these, and MPS is not safe across threads
        gpu = next((each for each in self.pool.devices.values() if each.type == "cuda"), None)
        if depth and gpu is not None and (self._copies is None or self._copies.device != gpu):
            self._copies = SideStream(gpu)
        return Prefetch(self.node, starts, depth, self._copies, self.stats)

    def cancel(self) -> None:
        """Ends the pass that is running."""
        running, self.running = self.running, CancelScope()
        running.cancel()
        stream, self.kept_stream = self.kept_stream, None
        if stream:
            stream.close()

    def close(self) -> None:
        if os.getpid() == self._owner:  # and not a forked child that drops its copy
            self.cancel()
            self.pool.close()
