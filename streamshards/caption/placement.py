"""This process's place in a job that torchrun or Slurm started."""

import contextlib
import datetime
import os
import time

import torch

from ..errors import ConfigError, check_int


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """From the arguments, else the tasks of torchrun or Slurm, within any Slurm array."""
    if (rank is None) != (world_size is None):
        raise ConfigError("give both the rank and the world size, or neither")
    if rank is None or world_size is None:
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            task, tasks = _variable("RANK", 0), _variable("WORLD_SIZE", 1)
        elif "SLURM_PROCID" in os.environ:
            task = _variable("SLURM_PROCID", 0)
            tasks = _variable("SLURM_STEP_NUM_TASKS", _variable("SLURM_NTASKS", 1))
        else:
            task, tasks = 0, 1
        element, elements = _array_place()
        rank, world_size = element * tasks + task, elements * tasks
    if check_int("rank", rank, 0) >= check_int("world_size", world_size):
        raise ConfigError(f"rank {rank} does not exist in a world of size {world_size}")
    return rank, world_size


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ConfigError(f'device must be "auto" or a torch device, not {name!r}') from None
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise ConfigError(f"the device is {name!r}, but there is no CUDA device")
    if device.index is None:
        local_rank = _variable("LOCAL_RANK", _variable("SLURM_LOCALID", 0))
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def finish_with_peers(failed: bool) -> None:
    """torchrun kills all ranks when one exits with an error, so that one waits for the rest."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    key = f"streamshards/captioned/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    with contextlib.suppress(RuntimeError):  # the store goes when its machine is done
        store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
            os.environ["MASTER_ADDR"],
            _variable("MASTER_PORT", 0),
            timeout=datetime.timedelta(seconds=10),
        )
        finished = store.add(key, 1)
        while failed and finished < _variable("WORLD_SIZE", 1):
            time.sleep(0.5)
            finished = store.add(key, 0)


def _array_place() -> tuple[int, int]:
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        return 0, 1
    first, step = _variable("SLURM_ARRAY_TASK_MIN", 0), _variable("SLURM_ARRAY_TASK_STEP", 1)
    count = _variable("SLURM_ARRAY_TASK_COUNT", 0)
    ids = range(first, _variable("SLURM_ARRAY_TASK_MAX", first + (count - 1) * step) + 1, step)
    mine = _variable("SLURM_ARRAY_TASK_ID", 0)
    if mine not in ids or count not in (0, len(ids)):
        raise ConfigError(
            "the Slurm array's ids are not evenly spaced; give the rank and world size"
        )
    return ids.index(mine), len(ids)


def _variable(name: str, default: int) -> int:
    value = os.environ.get(name, str(default))
    if not value.isdecimal():
        raise ConfigError(f"the variable {name} must be a whole number, not {value!r}")
    return int(value)
