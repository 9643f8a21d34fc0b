"""Tensors as plain bytes, on their way from a child process into a batch.

torch lets go of the GIL whenever a tensor is viewed or freed. Beside a training loop that is busy
in Python, winning it back takes 5 ms each time, so the parent makes no tensor for a single sample.
"""

from collections.abc import Sequence
from typing import Any

import torch


class _Mark:
    """Tells a packed tensor from the user's own tuples."""


def pack_fields(sample: Any) -> Any:
    if type(sample) is not dict:
        return sample
    return {field: _pack(value) for field, value in sample.items()}


def stack_packed(column: Sequence[Any]) -> torch.Tensor | None:
    """None unless all are packed alike."""
    if not all(map(_is_packed, column)) or len({value[2:] for value in column}) > 1:
        return None
    _, _, dtype, shape = column[0]
    joined = bytearray().join([value[1] for value in column])
    return torch.frombuffer(joined, dtype=dtype).view(len(column), *shape)


def unpack(value: Any) -> Any:
    if not _is_packed(value):
        return value
    return torch.frombuffer(bytearray(value[1]), dtype=value[2]).view(value[3])


def _is_packed(value: Any) -> bool:
    return type(value) is tuple and len(value) == 4 and value[0] is _Mark


def _pack(value: Any) -> Any:
    plain = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
    if not plain or not value.numel() or value.is_complex() or value.is_quantized:
        return value
    flat = value.detach().reshape(-1).contiguous()
    return _Mark, flat.view(torch.uint8).numpy().tobytes(), value.dtype, tuple(value.shape)
