"""`check_packing`, which proves that a model keeps the samples of a row apart."""

from collections.abc import Mapping
from typing import Any

import torch

from ..core.errors import ConfigError
from ..transforms.batching.packed_rows import BOUNDS, ROW_FIELDS, sequence_bounds
from ..transforms.chat.processor import is_token_types
from .known_models import known_as
from .model_inputs import model_inputs


def check_packing(model: Any, batch: Mapping[str, Any]) -> None:
    """Runs a packed batch, and then each of its samples alone, and compares their logits.

    Args:
        model: As for `ss.model_inputs`. It runs without dropout and gradients.
        batch: What `pack` and `batch` made, with the pictures still listed for each sample.

    Raises:
        AssertionError: A sample's logits differ by more than their dtype explains.
        ConfigError: The batch is not packed, or `ss.model_inputs` refuses the model.

    Examples:
        >>> rows = ss.shards("data/").alt_text().tokenize("bytes", length=32).pack(64).batch(2)
        >>> ss.testing.check_packing(llama, next(iter(rows)))
    """
    if not torch.is_tensor(segments := batch.get("segment_ids")) or segments.dim() != 2:
        raise ConfigError("check_packing takes a batch of packed rows, from pack() and batch()")
    if torch.is_tensor(batch.get("pixel_values")):
        raise ConfigError("check_packing needs each sample's pictures, so do not join them first")
    batch = {name: value for name, value in batch.items() if not name.endswith("labels")}
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        packed = _logits(model, batch).view(*segments.shape, -1)
        dtypes = {packed.dtype, *(each.dtype for each in model.parameters())}
        precision = max(torch.finfo(each).eps for each in dtypes if each.is_floating_point)
        for row, numbers in enumerate(segments):
            for number in filter(None, numbers.unique().tolist()):
                sample = _alone(batch, row, number, known_as(model) is not None)
                alone = _logits(model, sample)[0].float()
                error = (packed[row, numbers == number].float() - alone).abs().max()
                if not error <= precision**0.5 / 2 * alone.abs().max():
                    key = f" (key {sample['__key__'][0][0]!r})" if "__key__" in sample else ""
                    raise AssertionError(
                        f"sample {number} of row {row}{key} has other logits packed than alone: "
                        f"they differ by {error:.3g}, and reach {alone.abs().max():.3g}"
                    )
    finally:
        for module, mode in modes.items():
            module.training = mode


def _logits(model: Any, batch: Mapping[str, Any]) -> torch.Tensor:
    with torch.no_grad():
        output = model(**model_inputs(model, batch))
    logits: torch.Tensor = output["logits"] if isinstance(output, Mapping) else output
    return logits[0] if isinstance(logits, tuple) else getattr(logits, "logits", logits)


def _alone(batch: Mapping[str, Any], row: int, number: int, is_known: bool) -> dict[str, Any]:
    """A batch of one sample. A model of transformers is left to make its own positions."""
    segments, sample = batch["segment_ids"], dict[str, Any]()
    for name, value in batch.items():
        if torch.is_tensor(value) and value.shape[:2] == segments.shape:
            sample[name] = value[row, segments[row] == number][None]
        elif is_token_types(name):
            sample[name] = value[row][number - 1].view(1, -1)
        elif isinstance(value, list) and len(value) == len(segments):
            is_of_samples = isinstance(value[row], list)
            sample[name] = [value[row][number - 1 : number] if is_of_samples else value[row]]
    if is_known:
        return {name: value for name, value in sample.items() if name not in ROW_FIELDS}
    sample["segment_ids"] = torch.ones_like(sample["segment_ids"])
    return sample | (sequence_bounds(sample["position_ids"].cpu()) if BOUNDS[0] in batch else {})
