"""Run by torchrun. `shapes.py FOLDER STEPS` goes on for STEPS and is killed, or for 0 ends."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import piped

import streamshards as ss
from streamshards.io.output.atomic import write_json

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
a, b = (ss.shards(piped(ss.list_shards(folder / name))) for name in "ab")
blend = ss.mix({"a": a, "b": b}, weights={"a": 1, "b": steps + 1}).shuffle(6).alt_text()
pipelines = {
    "buckets": blend.decode_image(buckets=[(8, 16), (16, 8)]).batch(3, by="bucket", hold=4),
    "packed": blend.tokenize("bytes", length=8).pack(11, hold=5).batch(2),
    "reshuffled": blend.reshuffle(7).batch(3),
}
path = folder / "checkpoint"
saved = json.loads(path.read_text()) if path.exists() else {}
for name, pipeline in pipelines.items():
    with pipeline.loader() as loader:
        if name in saved:
            loader.load_state_dict(saved[name]["states"])
        done = saved.get(name, {}).get("done", [])
        for step, batch in enumerate(loader, 1):
            dist.all_reduce(torch.ones(1))  # hangs unless all ranks take this step
            mine = [batch["__key__"], batch["__valid__"].tolist()]
            everyone = [None] * dist.get_world_size()
            dist.all_gather_object(everyone, mine)
            done += everyone
            saved[name] = {"done": done, "states": ss.gather_states(loader)}
            if step == steps:
                break
        if name == "reshuffled" and dist.get_rank() == 0:
            write_json(path, saved)
            if steps:
                os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
