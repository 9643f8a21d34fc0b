"""Which rank this is, and whom it may talk to."""

import os
from typing import Any, NamedTuple

import torch.distributed as dist

from ..errors import ConfigError


class Ranks(NamedTuple):
    """`group` is None if the ranks never communicate."""

    rank: int
    world_size: int
    group: Any = None


def find_ranks(rank: int | None, world_size: int | None, group: Any) -> Ranks:
    explicit = rank is not None or world_size is not None
    ambient = group
    if ambient is None and dist.is_available() and dist.is_initialized():
        ambient = dist.group.WORLD
    found: tuple[int | None, int | None]
    if ambient is not None:
        found = dist.get_rank(ambient), dist.get_world_size(ambient)
        if found[0] == -1:
            raise ConfigError("this process is no member of the group given to the loader")
    elif rank is not None and world_size is not None:
        found = None, None
    else:
        found = _variable("RANK"), _variable("WORLD_SIZE")
    rank = found[0] if rank is None else rank
    world_size = (found[1] if world_size is None else world_size) or 1
    if rank is None and world_size > 1:
        raise ConfigError(f"the world size is {world_size}, but no rank is given: pass rank=")
    if not 0 <= (rank or 0) < world_size:
        raise ConfigError(f"rank {rank} does not exist in a world of size {world_size}")
    return Ranks(rank or 0, world_size, group if explicit else ambient)


def _variable(name: str) -> int | None:
    value = os.environ.get(name)
    try:
        return int(value) if value else None
    except ValueError:
        raise ConfigError(f"the variable {name} must be a whole number, not {value!r}") from None
