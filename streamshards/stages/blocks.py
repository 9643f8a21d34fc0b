"""A chunk's tensors as rows of one array, on their way into a batch.

torch lets go of the GIL whenever a tensor is viewed or freed, and beside a training loop that is
busy in Python, winning it back takes 5 ms. So where only the batch will see a sample's tensor,
none is made. Rows are plain tuples, which are the quickest to make and to pickle.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

Row: TypeAlias = tuple[type, NDArray[Any], int]
_COPIED_WITH_THE_GIL = 1 << 18


class _Mark:
    """Tells a row from the user's own tuples."""


def rows_of(block: NDArray[Any]) -> list[Row]:
    return [(_Mark, block, index) for index in range(len(block))]


def tensor_of(value: Any) -> Any:
    """A row's tensor. Any other value stays as it is."""
    return torch.from_numpy(value[1][value[2], ...]) if is_row(value) else value


def gather(samples: Sequence[Any]) -> None:
    """Turns each field whose tensors are all alike into rows."""
    if not samples or any(type(sample) is not dict for sample in samples):
        return
    for field, first in samples[0].items():
        if type(first) is torch.Tensor:
            blocks = [_as_block(sample.get(field)) for sample in samples]
            if _are_alike(blocks):
                for sample, row in zip(samples, rows_of(np.concatenate(blocks))):
                    sample[field] = row


def stack_rows(column: Sequence[Any]) -> torch.Tensor | None:
    """None unless there are rows, and all values are alike."""
    if not any(map(is_row, column)):
        return None
    parts: list[Any] = []
    block: Any = None
    start = stop = 0
    values: list[Any] = [*column, None]
    for value in values:
        row = is_row(value)
        if row and value[1] is block and value[2] == stop:
            stop += 1
            continue
        if block is not None:
            parts.append(block[start:stop])
        if row:
            block, start, stop = value[1], value[2], value[2] + 1
        else:
            block = None
            parts.append(_as_block(value))
    parts.pop()
    if not _are_alike(parts):
        return None
    if not 0 < sum(part.nbytes for part in parts) <= _COPIED_WITH_THE_GIL:
        return torch.from_numpy(np.concatenate(parts))
    joined = np.frombuffer(bytearray().join(parts), parts[0].dtype)
    return torch.from_numpy(joined.reshape(len(column), *parts[0].shape[1:]))


def is_row(value: Any) -> bool:
    return type(value) is tuple and len(value) == 3 and value[0] is _Mark


def _as_block(value: Any) -> Any:
    if type(value) is torch.Tensor:
        with contextlib.suppress(TypeError, RuntimeError):  # NumPy cannot hold every tensor
            return np.ascontiguousarray(value.numpy()[None])
    return None


def _are_alike(blocks: list[Any]) -> bool:
    kinds = {None if block is None else (block.dtype, block.shape[1:]) for block in blocks}
    return len(kinds) == 1 and None not in kinds
