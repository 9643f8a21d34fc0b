"""Which device is this rank's."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch

from ..core.errors import ConfigError
from ..transforms.to_device import device_name
from .ranks import local_rank

_GPUS = ("cuda", "xpu", "mps")  # in the order that "auto" tries them
_NUMBERED = ("cuda", "xpu")


def _resolved(target: str) -> torch.device:
    if target == "auto":
        return torch.device(next(filter(_is_there, _GPUS), "cpu"))
    kind = (device := torch.device(target)).type
    if kind in _GPUS and not _is_there(kind):
        raise ConfigError(
            f'the device is {target!r}, but there is no {kind.upper()} device; try "auto"'
        )
    return device


def _is_there(kind: str) -> bool:
    return bool(getattr(torch, kind).is_available())


def is_accelerator(target: str) -> bool:
    """Does not start CUDA, so children can still be forked afterwards."""
    return _resolved(target).type != "cpu"


def pick_device(target: str, *, claim: bool = False) -> torch.device:
    """The current device differs from thread to thread, so the caller's thread must ask.

    `claim` is for a model that we load: a bare "cuda" is then this rank's GPU, as "auto" is, and
    becomes the current device.
    """
    device = _resolved(target := device_name(target))
    if device.type not in _NUMBERED:
        return torch.device("cpu") if device.type == "cpu" else device
    gpus = getattr(torch, device.type)
    if device.index is None:
        own = local_rank() % gpus.device_count() if claim or target == "auto" else 0
        device = torch.device(device.type, own if claim else gpus.current_device() or own)
    if claim:
        gpus.set_device(device)
    return device


def device_for_objects(
    group: Any, in_use: Iterable[torch.device]
) -> contextlib.AbstractContextManager[Any]:
    """NCCL sends objects from the current device, which is GPU 0 on all ranks until it is set."""
    kinds = [pair.split(":")[0] for pair in torch.distributed.get_backend_config(group).split(",")]
    if "cpu" in kinds or (kind := kinds[0]) not in _NUMBERED:
        return contextlib.nullcontext()
    gpus = getattr(torch, kind)
    if (bound := group.bound_device_id) is not None:
        index = bound.index
    else:
        used = (device.index for device in in_use if device.type == kind)
        index = gpus.current_device() or next(used, local_rank() % gpus.device_count())
    switch: contextlib.AbstractContextManager[Any] = gpus.device(index)
    return switch
