"""Gathers states on the backend named, without ever setting the current device."""

import gc
import sys

import torch
import torch.distributed as dist

import streamshards as ss
from streamshards.distributed.devices import device_for_objects

dist.init_process_group(sys.argv[1])
with ss.samples(list(range(8))).loader() as loader:
    next(iter(loader))
    states = ss.gather_states(loader)
    assert states[dist.get_rank()] == loader.state_dict()
if sys.argv[1] == "nccl":
    # One rank alone gathers without NCCL, so this is all that a machine with one GPU shows.
    with device_for_objects(dist.group.WORLD, []):
        assert torch.cuda.current_device() == dist.get_rank()
    assert torch.cuda.current_device() == 0
print(f"gathered {len(states)} states")
dist.destroy_process_group()
del loader  # it holds the group, whose threads must end before Python does
gc.collect()
