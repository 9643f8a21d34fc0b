"""The `to` stage. It copies on the current stream, which the runtime picks."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import ConfigError, check_int
from ..items import Item
from .base import ItemStage, Place
from .containers import map_tensors

_WORTH_SPLITTING = 8 << 20


def device_name(device: Any) -> str:
    try:
        if isinstance(device, int):
            return f"cuda:{check_int('device', device, 0)}"
        return "auto" if device == "auto" else str(torch.device(device))
    except (RuntimeError, TypeError):
        raise ConfigError(f'device must be "auto" or a torch device, not {device!r}') from None


@dataclass(frozen=True, repr=False)
class To(ItemStage):
    name = "to"
    device: str
    streams: int = 1

    def __post_init__(self) -> None:
        check_int("streams", self.streams)

    @property
    def target(self) -> str:
        return self.device

    def apply(self, value: Any, item: Item, place: Place) -> Any:
        return move(value, place.devices[self.device], self.streams)


def move(value: Any, device: torch.device, streams: int = 1) -> Any:
    return map_tensors(value, lambda tensor: _copy(tensor, device, streams))


def _copy(tensor: torch.Tensor, device: torch.device, streams: int) -> torch.Tensor:
    if device.type != "cuda" or tensor.device.type != "cpu" or tensor.layout != torch.strided:
        return tensor.to(device)
    if streams == 1 or tensor.nbytes < _WORTH_SPLITTING or not tensor.is_contiguous():
        pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return pinned.to(device, non_blocking=True)
    current = torch.cuda.current_stream(device)
    result = torch.empty_like(tensor, device=device)
    helpers = _helper_streams(device, streams)
    for helper, source, target in zip(
        helpers, tensor.view(-1).chunk(streams), result.view(-1).chunk(streams)
    ):
        pinned = source.pin_memory()
        # The memory may be in use by earlier work of the stream that allocated it.
        helper.wait_stream(current)
        with torch.cuda.stream(helper):
            target.copy_(pinned, non_blocking=True)
    for helper in helpers:
        current.wait_stream(helper)
    return result


@functools.cache
def _helper_streams(device: torch.device, count: int) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(count)]
