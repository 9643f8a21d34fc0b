"""The `to` stage. It copies on the current stream, which the runtime picks."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch

from ..contracts.item import Item
from ..contracts.transform import StageContext, Transform
from ..core.errors import ConfigError, check_int
from .containers import map_tensors
from .cuda_streams import copy_to


def device_name(device: Any) -> str:
    try:
        if isinstance(device, int):
            return f"cuda:{check_int('device', device, 0)}"
        return "auto" if device == "auto" else str(torch.device(device))
    except (RuntimeError, TypeError):
        raise ConfigError(f'device must be "auto" or a torch device, not {device!r}') from None


@dataclass(frozen=True, repr=False)
class To(Transform):
    name = "to"
    device: str
    streams: int = 1

    def __post_init__(self) -> None:
        check_int("streams", self.streams)

    @property
    def target(self) -> str:
        return self.device

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        return move(value, context.devices[self.device], self.streams)


def move(value: Any, device: torch.device, streams: int = 1) -> Any:
    return map_tensors(value, lambda tensor: copy_to(_held_by(device, tensor), device, streams))


def _held_by(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    if device.type != "mps" or tensor.dtype != torch.float64:
        return tensor
    warnings.warn("MPS has no float64, so such tensors become float32", stacklevel=1)
    return tensor.float()
