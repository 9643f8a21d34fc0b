"""The CUDA side stream, and the hand-over from it to the consumer's."""

import os
from typing import Any

import torch

from ..errors import ConfigError
from ..items import Chunk
from ..stages.containers import map_tensors


def is_accelerator(target: str) -> bool:
    if target == "auto":
        return torch.cuda.is_available()
    kind = torch.device(target).type
    if kind == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f'the pipeline names {target!r}, but there is no CUDA device; try "auto"')
    return kind != "cpu"


def resolve_device(target: str) -> torch.device:
    """The current device differs from thread to thread, so the caller's thread must ask."""
    if target == "auto":
        if not torch.cuda.is_available():
            return torch.device("cpu")
        local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0
        index = torch.cuda.current_device() or int(local_rank) % torch.cuda.device_count()
        return torch.device("cuda", index)
    device = torch.device(target)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def hand_over(chunk: Chunk, ready: Any, device: torch.device) -> None:
    """Makes the consumer's stream wait for a chunk, and keeps its memory from early reuse."""
    stream = torch.cuda.current_stream(device)
    stream.wait_event(ready)

    def claim(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device == device and tensor.layout == torch.strided:
            tensor.record_stream(stream)
        return tensor

    for item in chunk:
        map_tensors(item.value, claim)
