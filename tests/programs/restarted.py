"""Run by two torchrun agents. Rank 1 dies once, and both then start again on the same store."""

import datetime
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import streamshards as ss
from streamshards.distributed.step_sync import default_store

data, out = sys.argv[1], Path(sys.argv[2])
rank, died = int(os.environ["RANK"]), out / "died"
pipeline = ss.shards(data, counts=[2, 6]).shuffle(4).batch(1)
loader = pipeline.loader(workers=1)
len(loader)  # as a scheduler asks, before there is a group
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
# Gloo leaves its address in the store, where the next attempt may read it before the new one.
dist.barrier()
assert default_store().delete_key(f"cpu//0/{rank}")
second_attempt, flags = died.exists(), []
for batch in loader:
    dist.all_reduce(torch.ones(1))
    flags += batch["__valid__"].tolist()
    if rank == 1 and not second_attempt and len(flags) == 4:
        died.touch()
        os.kill(os.getpid(), signal.SIGKILL)
(out / f"{rank}.json").write_text(json.dumps([flags, len(loader)]))
dist.barrier()
dist.destroy_process_group()
