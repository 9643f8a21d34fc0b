"""A loader under the Trainer of transformers."""

import itertools
import json
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

import torch
import transformers

from ..api.loader import Loader, gather_states
from ..core.errors import ConfigError, StateError
from ..io.output.atomic import write_json
from ..transforms.chat.stage import Chat
from .model_inputs import model_inputs

STATE_FILE = "streamshards_state.json"


class Trainer(transformers.Trainer):
    """The Trainer of transformers on a loader, with all ranks' positions in each checkpoint.

    Packed rows and conversations reach the model through `ss.model_inputs`. Padding adds nothing to
    the loss: its token labels become -100, or its rows are dropped if the labels are of another
    kind. If you override `compute_loss`, weigh by `inputs["__valid__"]`. For evaluation, give it an
    ordinary `eval_dataset`, such as an unbatched `pipeline.dataset()`.

    Args:
        *args: Those of `transformers.Trainer`.
        loader: Its pipeline sets the batch size, and it keeps its own epoch.
        **kwargs: Those of `transformers.Trainer`.

    Raises:
        ConfigError: `args.max_steps` is not set.

    Examples:
        >>> from transformers import TrainingArguments
        >>> from streamshards.adapters.trainer import Trainer
        >>> tokens = ss.shards("data/").alt_text().tokenize("bytes", length=16)
        >>> batches = tokens.map(lambda x: x | {"labels": x["input_ids"]}).batch(2)
        >>> arguments = TrainingArguments("run/", max_steps=2, use_cpu=True, report_to="none")
        >>> Trainer(model=llama, args=arguments, loader=batches.loader()).train().global_step
        {'train_runtime': ...}
        2
    """

    def __init__(self, *args: Any, loader: Loader, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.args.max_steps <= 0:
            raise ConfigError("a Trainer on a loader needs args.max_steps")
        self.loader = loader
        self.args.ignore_data_skip = True  # the loader resumes without replaying

    def get_train_dataloader(self) -> Any:
        return _Epochs(self.loader)

    def compute_loss(
        self,
        model: Any,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        valid = torch.as_tensor(inputs.get("__valid__", True))
        given = {name: value for name, value in inputs.items() if not name.startswith("__")}
        if not valid.any():
            given |= {"labels": inputs["__labels__"]} if "__labels__" in inputs else {}
        elif not valid.all() and "__labels__" not in inputs:
            given = {name: _real_rows(value, valid) for name, value in given.items()}
        if "segment_ids" in given or self.loader._recipe.has(Chat):
            given = model_inputs(model, given)
            if torch.is_tensor(num_items_in_batch):  # conversations may have nothing to train on
                num_items_in_batch = num_items_in_batch.clamp(min=1)
        if not valid.any():
            # The model still runs, since the other ranks wait for this one's gradients.
            loss, outputs = super().compute_loss(model, given, return_outputs=True)
            return (loss * 0, outputs) if return_outputs else loss * 0
        return super().compute_loss(model, given, return_outputs, num_items_in_batch)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # Before the rest, so that no checkpoint that looks whole lacks it.
        states = gather_states(self.loader)
        if self.args.should_save:
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            write_json(folder / STATE_FILE, states)
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            path = Path(checkpoint, STATE_FILE)
            if not path.is_file():
                raise StateError(f"there is no {path}, so the position in the data is not known")
            self.loader.load_state_dict(json.loads(path.read_bytes()))


def _with_padding_ignored(batch: Any) -> Any:
    """Labels of tokens become -100 here, before the Trainer counts them."""
    if not isinstance(batch, MutableMapping) or not torch.is_tensor(labels := batch.get("labels")):
        return batch
    valid = torch.as_tensor(batch.get("__valid__", True), device=labels.device)
    if labels.dim() == 2 and labels.dtype == torch.int64 and not valid.all():
        batch["labels"], batch["__labels__"] = labels.masked_fill(~valid.view(-1, 1), -100), labels
    return batch


def _real_rows(value: Any, valid: torch.Tensor) -> Any:
    if isinstance(value, list) and len(value) == len(valid):
        return list(itertools.compress(value, valid.tolist()))
    has_rows = torch.is_tensor(value) and value.shape[:1] == valid.shape
    return value[valid.to(value.device)] if has_rows else value


class _Epochs:
    """No DataLoader, so that Accelerate does not split it again. It has no `set_epoch` either,
    which the Trainer would call with 0 after a restore."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        # A checkpoint at an epoch's very end leaves an empty rest, at which the Trainer would stop.
        for _ in range(2):
            empty = True
            for batch in self._loader:
                empty = False
                yield _with_padding_ignored(batch)
            if not empty:
                return
