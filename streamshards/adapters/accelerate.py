"""A loader under Accelerate."""

from collections.abc import Iterator
from typing import Any

from ..api.loader import Loader, gather_states


class Resumable:
    """Puts all ranks' positions into `accelerator.save_state`, for a resume on any world size.

    The loader has split the data already. This is no DataLoader, so `accelerator.prepare` leaves
    it alone; one around `pipeline.dataset()` would be split again, or read on rank 0 only.

    `load_state` also restores Accelerate's count of accumulated batches. With `lanes` on another
    world size, set `accelerator.step = 0` after it, so that each update has one global batch.

    Args:
        loader: Put `.to("auto")` in its pipeline.

    Examples:
        >>> from streamshards.adapters.accelerate import Resumable
        >>> batches = Resumable(ss.shards("data/").batch(4).loader(seed=0))
        >>> len(list(batches))  # after accelerator.register_for_checkpointing(batches)
        2
    """

    def __init__(self, loader: Loader) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def state_dict(self) -> dict[str, Any]:
        """A collective: every rank must call it, as `save_state` does."""
        return {"ranks": gather_states(self.loader)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loader.load_state_dict(state["ranks"])
