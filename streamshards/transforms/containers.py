"""Reaches the tensors inside nested containers."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch


class Pair(NamedTuple):
    """A size or a place in pixels. Unlike other tuples, a batch of them is a tensor."""

    rows: int
    columns: int


def is_tensordict(value: Any) -> bool:
    module = sys.modules.get("tensordict")
    return module is not None and isinstance(value, module.TensorDictBase)


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """A copy of the containers with each tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if is_tensordict(value):
        return value.apply(change, device=None)
    if isinstance(value, Mapping):
        changed = {name: map_tensors(inner, change) for name, inner in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return changed
        value = copy.copy(value)
        for name, inner in changed.items():  # a ModelOutput refuses `update`
            value[name] = inner
    elif isinstance(value, list | tuple):
        parts = [map_tensors(inner, change) for inner in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, map_tensors(getattr(value, field.name), change))
    return value


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    )


def as_tensor(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
