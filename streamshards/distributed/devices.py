"""Which device is this rank's."""

import torch

from ..core.errors import ConfigError
from ..transforms.to_device import device_name
from .ranks import local_rank


def is_accelerator(target: str) -> bool:
    """Does not start CUDA, so children can still be forked afterwards."""
    if target == "auto":
        return torch.cuda.is_available()
    kind = torch.device(target).type
    if kind == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f'the device is {target!r}, but there is no CUDA device; try "auto"')
    return kind != "cpu"


def pick_device(target: str, *, claim: bool = False) -> torch.device:
    """The current device differs from thread to thread, so the caller's thread must ask.

    `claim` is for a model that we load: a bare "cuda" is then this rank's GPU, as "auto" is, and
    becomes the current device.
    """
    if not is_accelerator(target := device_name(target)):
        return torch.device("cpu")
    device = torch.device("cuda" if target == "auto" else target)
    if device.type == "cuda" and device.index is None:
        own = local_rank() % torch.cuda.device_count() if claim or target == "auto" else 0
        device = torch.device("cuda", own if claim else torch.cuda.current_device() or own)
    if claim and device.type == "cuda":
        torch.cuda.set_device(device)
    return device
