"""Sees to it that padding is false in `__valid__`, whatever the stages have made of a batch."""

from collections.abc import MutableMapping
from typing import Any

import torch

from ..contracts.item import Item
from ..transforms.containers import is_tensordict

UNMARKED = (
    'even="pad" repeats samples, but these items have no place for the __valid__ flags that say '
    'which. Make them dicts, put "__valid__" in to_tuple after batch, or pass even="off"'
)


def mark_real(item: Item, batched: bool) -> bool:
    """For an item that has real samples. False if its repeats, if it has any, cannot be told."""
    value, holder = item.value, _holder(item.value)
    if _flags_in(value) or (holder is not None and "__valid__" in holder):
        return True
    real, rows = item.rows or (0, 0)
    if _is_list_of_dicts(value) and (real == rows or len(value) == rows):
        if real < rows:  # the repeats may be the very dicts of earlier rows
            value[real:] = [{**sample, "__valid__": False} for sample in value[real:]]
        for sample in value:
            sample.setdefault("__valid__", True)
        return True
    if holder is not None and (rows or holder is value):
        holder["__valid__"] = _flags(real, rows, holder) if rows else True
    return holder is not None and bool(rows or not batched)


def mark_filler(item: Item) -> bool:
    """For an item that is all repeats. False if that cannot be told."""
    value, holder = item.value, _holder(item.value)
    if _is_list_of_dicts(value):
        value[:] = [{**sample, "__valid__": False} for sample in value]
    elif holder is None:
        return _flags_in(value)
    elif torch.is_tensor(flags := holder.get("__valid__", None)):
        holder["__valid__"] = torch.zeros_like(flags)
    else:
        holder["__valid__"] = _flags(0, item.rows[1], holder) if item.rows else False
    return True


def _flags(real: int, rows: int, batch: Any) -> torch.Tensor:
    device = next((each.device for each in batch.values() if torch.is_tensor(each)), None)
    return torch.arange(rows, device=device) < real


def _holder(value: Any) -> Any:
    first = value[0] if isinstance(value, tuple) and value else value
    return first if isinstance(first, MutableMapping) or is_tensordict(first) else None


def _is_list_of_dicts(value: Any) -> bool:
    return type(value) is list and bool(value) and all(isinstance(each, dict) for each in value)


def _flags_in(value: Any) -> bool:
    """As `to_tuple(..., "__valid__")` leaves them."""
    return isinstance(value, tuple) and any(
        torch.is_tensor(each) and each.dtype == torch.bool and each.dim() == 1 for each in value
    )
