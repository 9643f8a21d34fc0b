"""A chunk's tensors as rows of one array, on their way into a batch.

torch lets go of the GIL whenever a tensor is viewed or freed, and beside a training loop that is
busy in Python, winning it back takes 5 ms. So where only the batch will see a sample's tensor,
none is made. Rows are plain tuples, which are the quickest to make and to pickle.
"""

import contextlib
from collections.abc import Iterator, Sequence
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


def array_of(value: Row | torch.Tensor) -> Any:
    return value.numpy() if isinstance(value, torch.Tensor) else value[1][value[2]]


def with_rows(samples: list[Any]) -> list[Any]:
    """The samples, with rows in each field whose tensors are all alike."""
    if not samples or any(type(sample) is not dict for sample in samples):
        return samples
    samples = [dict(sample) for sample in samples]  # a user's function may keep its own
    for field, first in samples[0].items():
        if type(first) is torch.Tensor:
            blocks = [_as_block(sample.get(field)) for sample in samples]
            if _are_alike(blocks):
                for sample, row in zip(samples, rows_of(np.concatenate(blocks))):
                    sample[field] = row
    return samples


def stack_rows(column: Sequence[Any]) -> torch.Tensor | None:
    """None unless there are rows, and all values are alike."""
    if not any(map(is_row, column)):
        return None
    parts = list(_runs(column))
    if not _are_alike(parts):
        return None
    if not 0 < sum(part.nbytes for part in parts) <= _COPIED_WITH_THE_GIL:
        return torch.from_numpy(np.concatenate(parts))
    joined = np.frombuffer(bytearray().join(parts), parts[0].dtype)
    return torch.from_numpy(joined.reshape(len(column), *parts[0].shape[1:]))


def is_row(value: Any) -> bool:
    return type(value) is tuple and len(value) == 3 and value[0] is _Mark


def _runs(column: Sequence[Any]) -> Iterator[Any]:
    """Each stretch of neighbouring rows as one array."""
    at = 0
    while at < len(column):
        value, count = column[at], 1
        if is_row(value):
            _, block, start = value
            for other in column[at + 1 : at + len(block) - start]:
                follows = type(other) is tuple and len(other) == 3 and other[1] is block
                if not follows or other[2] != start + count:
                    break
                count += 1
            yield block[start : start + count]
        else:
            yield _as_block(value)
        at += count


def _as_block(value: Any) -> Any:
    if type(value) is torch.Tensor:
        with contextlib.suppress(TypeError, RuntimeError):  # NumPy cannot hold every tensor
            return np.ascontiguousarray(value.numpy()[None])
    return None


def _are_alike(blocks: list[Any]) -> bool:
    kinds = {None if block is None else (block.dtype, block.shape[1:]) for block in blocks}
    return len(kinds) == 1 and None not in kinds
