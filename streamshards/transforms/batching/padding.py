"""Pads the ragged fields of a batch."""

import functools
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from ...core.errors import BadData, ConfigError, check_choice, check_int, check_names
from ..containers import as_tensor, is_array


class Padding(NamedTuple):
    """With no `side`, a field follows the tokens if it is as long as they are."""

    field: str
    value: float | None = None
    axis: int = -1
    side: str | None = None


def paddings(pad: Any) -> tuple[Padding, ...]:
    """From names, or from a dict of names to values or to dicts of `value`, `axis` and `side`."""
    if not isinstance(pad, Mapping):
        return tuple(map(Padding, check_names("pad", pad)))
    found: list[Padding] = []
    for field in check_names("pad", list(pad)):
        how = pad[field] if isinstance(pad[field], Mapping) else {"value": pad[field]}
        for name in how:
            check_choice(f"each setting of pad[{field!r}]", name, "value", "axis", "side")
        padding = Padding(field, **{"value": 0, **how})
        if not isinstance(padding.value, numbers.Real):
            raise ConfigError(f"pad[{field!r}] needs a number to pad with, not {padding.value!r}")
        check_int("axis", padding.axis, -64)
        check_choice("side", padding.side, None, "left", "right")
        found.append(padding)
    return tuple(found)


def padded(column: list[Any], padding: Padding) -> tuple[torch.Tensor, torch.Tensor]:
    """The batch, and its mask of batch x length."""
    field, axis, side = padding.field, padding.axis, padding.side or "right"
    if not all(is_array(value) or isinstance(value, list) for value in column):
        raise BadData(f"pad= names {field!r}, but not every sample has a tensor there")
    tensors = [torch.tensor(each) if isinstance(each, list) else as_tensor(each) for each in column]
    if any(not -tensor.dim() <= axis < tensor.dim() for tensor in tensors):
        raise BadData(f"{field!r} has no axis {axis} to pad")
    sequences = [tensor.movedim(axis, 0) for tensor in tensors]
    if len({sequence.shape[1:] for sequence in sequences}) > 1:
        raise BadData(
            f"only {'the last axis' if axis == -1 else f'axis {axis}'} is padded, but {field!r} "
            f"differs in another; choose it as in pad={{{field!r}: {{'axis': 0}}}}"
        )
    dtypes = {tensor.dtype for tensor in tensors if tensor.numel()} or {tensors[0].dtype}
    if len(dtypes) > 1:
        raise BadData(f"{field!r} has different dtypes: {sorted(map(str, dtypes))}")
    dtype, value = dtypes.pop(), padding.value or 0
    check_fits(field, dtype, value)
    # With plain strides. Those of a mono sound, once its axes are moved, make it 4 times slower.
    sequences = [sequence.to(dtype).flatten().view(sequence.shape) for sequence in sequences]
    batch = pad_sequence(sequences, True, value, side)
    ones = [torch.ones(len(sequence), dtype=torch.bool) for sequence in sequences]
    return batch.movedim(1, axis + (axis >= 0)).contiguous(), pad_sequence(ones, True, 0, side)


@functools.lru_cache
def check_fits(field: str, dtype: torch.dtype, value: float) -> None:
    if not dtype.is_floating_point and torch.tensor(value).to(dtype).item() != value:
        raise BadData(f"{field!r} is {dtype}, which cannot hold the padding {value}")
