"""A pipeline as a torch IterableDataset."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..contracts.recipe import Recipe
from ..core.errors import check_int
from ..distributed.ranks import find_ranks, warn_of_unsplit_tasks
from ..runtime.options import Options
from .loader import Loader


class Dataset(torch.utils.data.IterableDataset[Any]):
    """Splits among ranks and DataLoader workers. Call `set_epoch` for another shuffle."""

    def __init__(self, recipe: Recipe, options: Options) -> None:
        self._recipe, self._options = recipe, options
        # Shared, so that persistent workers see each new epoch.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(check_int("epoch", epoch, 0))

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no process group to ask."""
        known = self._options.group is not None or torch.distributed.is_initialized()
        return {**vars(self), "_options": self._ranked() if known else self._options}

    def __iter__(self) -> Iterator[Any]:
        options = self._ranked()
        if worker := torch.utils.data.get_worker_info():
            options = replace(options, workers=0, worker=worker.id, num_workers=worker.num_workers)
        with Loader(self._recipe, options) as loader:
            loader.set_epoch(int(self._epoch))
            yield from loader

    def _ranked(self) -> Options:
        options = self._options
        rank, world_size, _ = find_ranks(options.rank, options.world_size, options.group)
        warn_of_unsplit_tasks(options.rank, options.world_size)
        return replace(options, rank=rank, world_size=world_size, group=None)
