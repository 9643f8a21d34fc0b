"""A loader under Lightning."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import lightning

from ..api.loader import Loader, gather_states
from ..api.pipeline import Pipeline
from ..core.errors import StateError


class Feed(lightning.Callback):
    """Both Lightning's training data, and the callback that checkpoints it. Pass it in both places.

    Lightning reads a batch ahead and stores only rank 0's state. This saves the position of the
    last batch that was trained on, for all ranks, so the run resumes on any world size.

    It has no length, so give schedules a `max_steps`. Lightning counts an epoch that `max_steps`
    cut short as done, so a run that goes on from there spends its next epoch on the rest. With
    `compose`, only a checkpoint from the end of an epoch resumes.

    Args:
        pipeline: Makes the batches.
        **loader_options: Those of `pipeline.loader`.

    Examples:
        >>> import lightning
        >>> from streamshards.adapters.lightning import Feed
        >>> feed = Feed(ss.shards("data/").shuffle().batch(4), seed=0)
        >>> trainer = lightning.Trainer(callbacks=[feed])  # then trainer.fit(model, feed)
    """

    def __init__(self, pipeline: Pipeline, **loader_options: Any) -> None:
        self._pipeline, self._options = pipeline, loader_options
        self._loader: Loader | None = None
        self._fetched: deque[dict[str, Any]] = deque()
        self._epoch = 0
        self._trained: dict[str, Any] | None = None
        self._restored: list[dict[str, Any]] | None = None

    @property
    def loader(self) -> Loader:
        """Made at first use, in the process that trains."""
        if self._loader is None:
            self._loader = self._pipeline.loader(**self._options)
        return self._loader

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loader": None}

    def __iter__(self) -> Iterator[Any]:
        if self._restored is not None:
            self._restore(self._restored)
        self._fetched.clear()
        self._epoch = self.loader.epoch
        self._trained = self._position(midway=False)
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        for batch in self.loader:
            self._fetched.append(self._position(midway=True))
            yield batch
        # Lightning knows by now that the last batch ends the epoch, and resumes in the next one.
        if self._fetched:
            self._fetched[-1] = self._position(midway=False)
        else:
            self._trained, self._restored = self._position(midway=False), None

    def _position(self, midway: bool) -> dict[str, Any]:
        try:
            return self.loader.state_dict()
        except StateError as error:  # as with compose(), which can only start an epoch
            return {"epoch": self.loader.epoch, "refusal": str(error) if midway else None}

    def _restore(self, states: list[dict[str, Any]]) -> None:
        if "refusal" not in states[0]:
            self.loader.load_state_dict(states)
        elif states[0]["refusal"]:
            raise StateError(f"the checkpoint is from inside an epoch, and {states[0]['refusal']}")
        else:
            self.loader.set_epoch(states[0]["epoch"])

    def on_train_batch_end(
        self, trainer: lightning.Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._trained, self._restored = self._fetched.popleft(), None
        # An epoch that `limit_train_batches` cuts short must not come again.
        if batch_idx + 1 >= trainer.num_training_batches:
            self.loader.set_epoch(self._epoch + 1)
            self._trained = self._position(midway=False)

    def state_dict(self) -> dict[str, Any]:
        """A collective, which Lightning calls on every rank."""
        if self._trained is None:
            return {"ranks": self._restored} if self._restored else {}
        return {"ranks": gather_states(self.loader, self._trained)}

    def on_load_checkpoint(
        self, trainer: lightning.Trainer, module: Any, checkpoint: dict[str, Any]
    ) -> None:
        """Lightning accumulates gradients by this rank's count of batches in the epoch.

        With lanes on another world size, that count must be what it would have been there.
        """
        states = checkpoint.get("callbacks", {}).get(self.state_key, {}).get("ranks")
        if self._options.get("lanes") and states and "world_size" in states[0]:
            counts = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]
            done = counts["processed"]
            more = done * states[0]["world_size"] // self.loader.world_size - done
            counts.update({name: max(0, count + more) for name, count in counts.items()})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict["ranks"]

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        if self._loader is not None:
            self._loader.close()
