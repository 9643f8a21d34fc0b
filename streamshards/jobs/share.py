"""Which of a job's shards are this process's."""

import logging
import os
from typing import NamedTuple

from ..distributed.ranks import find_ranks, variable
from .task import Task

log = logging.getLogger("streamshards")


class Share(NamedTuple):
    """`in_array` if the ranks were found among the elements of a Slurm array."""

    rank: int
    world_size: int
    tasks: list[Task]
    in_array: bool


def find_share(everything: list[Task], rank: int | None, world_size: int | None) -> Share:
    elements = variable("SLURM_ARRAY_TASK_COUNT", 1) if rank is None else 1
    rank, world_size, _ = find_ranks(rank, world_size, job=True)
    tasks = everything[rank::world_size]
    if elements > 1 and len(everything) == 1:
        # It may be this element's own. If all have the same, they take turns and one does it.
        tasks = everything if rank % (world_size // elements) == 0 else []
    elif elements > 1:
        log.warning(
            "as rank %d of %d in a Slurm array, this task takes %d of the %d shards. If each "
            "element has shards of its own, pass --rank 0 --world-size 1",
            *(rank, world_size, len(tasks), len(everything)),
        )
    return Share(rank, world_size, tasks, elements > 1)


def array_id() -> str | None:
    return str(variable("SLURM_ARRAY_JOB_ID", 0)) if "SLURM_ARRAY_JOB_ID" in os.environ else None
