"""Which rank this is, and whom it may talk to."""

import multiprocessing
import os
import warnings
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..core.errors import ConfigError, check_int


class Ranks(NamedTuple):
    """`group` is None if the ranks never communicate."""

    rank: int
    world_size: int
    group: Any = None


def find_ranks(
    rank: int | None, world_size: int | None, group: Any = None, *, job: bool = False
) -> Ranks:
    """From the arguments, else the process group, else torchrun's variables.

    The ranks of a `job` share only a folder. It uses no process group, and counts Slurm's tasks
    and array elements too. A loader never does, since those are often runs of their own.
    """
    explicit = rank is not None or world_size is not None
    if job and (rank is None) != (world_size is None):
        raise ConfigError("give both the rank and the world size, or neither")
    ambient = group
    if ambient is None and not job and dist.is_available() and dist.is_initialized():
        ambient = dist.group.WORLD
    found: tuple[int, int] = (-1, 1)
    if ambient is not None:
        found = dist.get_rank(ambient), dist.get_world_size(ambient)
        if found[0] == -1:
            raise ConfigError("this process is no member of the group given to the loader")
    elif rank is None or world_size is None:
        found = _job_task() if job else (variable("RANK", -1), variable("WORLD_SIZE", 1) or 1)
    world_size = check_int("world_size", found[1] if world_size is None else world_size)
    if rank is None and found[0] < 0 and world_size > 1:
        raise ConfigError(f"the world size is {world_size}, but no rank is given: pass rank=")
    rank = check_int("rank", max(found[0], 0) if rank is None else rank, 0)
    if rank >= world_size:
        raise ConfigError(f"rank {rank} does not exist in a world of size {world_size}")
    return Ranks(rank, world_size, group if explicit else ambient)


def warn_of_unsplit_tasks(rank: int | None, world_size: int | None) -> None:
    """Takes the arguments that a loader was given."""
    tasks = variable("SLURM_STEP_NUM_TASKS", variable("SLURM_NTASKS", 1))
    in_step = "SLURM_PROCID" in os.environ and "WORLD_SIZE" not in os.environ
    if tasks > 1 and in_step and rank is None and world_size is None and not dist.is_initialized():
        warnings.warn(
            f"this is one of {tasks} Slurm tasks, but it has no process group, so it reads all of "
            "the data. Call init_process_group first, or pass rank= and world_size=",
            stacklevel=1,
        )


def local_rank() -> int:
    return variable("LOCAL_RANK", variable("SLURM_LOCALID", 0))


def local_world_size(world_size: int) -> int:
    """How many ranks run on this machine, given how many this loader has."""
    if stated := variable("LOCAL_WORLD_SIZE", 0):
        return stated
    if dist.is_available() and dist.is_initialized():
        world_size = dist.get_world_size()
    elif multiprocessing.parent_process() is None:
        return 1  # a rank that was started by hand may well have its machine to itself
    per_node = -(-world_size // variable("SLURM_STEP_NUM_NODES", 1))
    return min(per_node, torch.cuda.device_count() or per_node)


def variable(name: str, default: int) -> int:
    """A launcher's environment variable."""
    value = os.environ.get(name)
    try:
        return int(value) if value else default
    except ValueError:
        raise ConfigError(f"the variable {name} must be a whole number, not {value!r}") from None


def _job_task() -> tuple[int, int]:
    task, tasks = 0, 1
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        task, tasks = variable("RANK", 0), variable("WORLD_SIZE", 1)
    elif "SLURM_PROCID" in os.environ:
        task = variable("SLURM_PROCID", 0)
        tasks = variable("SLURM_STEP_NUM_TASKS", variable("SLURM_NTASKS", 1))
    element, elements = _array_place()
    return element * tasks + task, elements * tasks


def _array_place() -> tuple[int, int]:
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        return 0, 1
    first, step = variable("SLURM_ARRAY_TASK_MIN", 0), variable("SLURM_ARRAY_TASK_STEP", 1)
    count = variable("SLURM_ARRAY_TASK_COUNT", 0)
    ids = range(first, variable("SLURM_ARRAY_TASK_MAX", first + (count - 1) * step) + 1, step)
    mine = variable("SLURM_ARRAY_TASK_ID", 0)
    if mine not in ids or count not in (0, len(ids)):
        raise ConfigError(
            "the Slurm array's ids are not evenly spaced; give the rank and world size"
        )
    return ids.index(mine), len(ids)
