"""Run by torchrun on four ranks. Writes what each scenario delivered to OUT/RANK.json."""

import datetime
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from extensions import ByLength
from helpers import make_shards, plain

import streamshards as ss
from streamshards.distributed.step_sync import default_store

out = Path(sys.argv[1])
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
rank = dist.get_rank()
uneven = make_shards(out / f"uneven{rank}", [13, 0, 4, 6], bad={"3-0", "3-1"})
results = {}


def steps(loader, lockstep=True, group=None):
    found = []
    for batch in loader:
        if lockstep:
            dist.all_reduce(torch.ones(1), group=group)
        found.append([batch["__key__"], batch["__valid__"].tolist()])
    return found


chain = ss.shards(uneven).shuffle(4).decode_image(4).batch(3)
with chain.loader(on_error="skip") as loader:
    results["uneven"] = steps(loader)
    results["no lockstep"] = steps(loader, lockstep=False)
results["off"] = steps(chain.loader(on_error="skip", even="off"), lockstep=False)
results["inference"] = steps(ss.shards(uneven).batch(3).loader(), lockstep=False)
results["tiny"] = steps(
    ss.shards(make_shards(out / f"tiny{rank}", [2])).shuffle(4).batch(3).loader()
)
own = ss.samples(({"__key__": f"{rank}-{n}"} for n in range(1 + 2 * rank)), presplit=True)
results["generators"] = steps(own.batch(2).loader(even="pad"))

buckets = ss.shards(uneven).shuffle(4).alt_text().apply(ByLength(3), elastic=True)
results["operator"] = steps(buckets.collate().loader())
results["lists"] = [[each["__valid__"] for each in samples] for samples in buckets.loader()]

counted = ss.shards(uneven, counts=[13, 0, 4, 6]).shuffle(4).batch(3).loader()
results["length"] = [len(counted), len(steps(counted))]

replicas = [dist.new_group(members) for members in ([0, 2], [1, 3])]
results["sub-group"] = steps(chain.loader(on_error="skip", group=replicas[rank % 2]))

with chain.loader(on_error="skip") as loader:
    trace = [(plain(batch), ss.gather_states(loader), loader.state_dict()) for batch in loader]
    for step, (_, everyone, mine) in enumerate(trace, 1):
        assert everyone[rank] == mine
        loader.load_state_dict(mine)
        assert plain(list(loader)) == [batch for batch, _, _ in trace[step:]]
    results["resumed"] = len(trace)

with ss.shards(uneven).batch(3).loader(even="pad") as loader:
    results["early exit"] = [next(iter(loader))["__key__"]] if rank == 0 else steps(loader, False)

try:
    results["failure"] = steps(ss.shards(uneven).decode_image(4).batch(3).loader(even="pad"), False)
except ss.SampleError as error:
    results["failure"] = str(error)

try:
    results["seeds"] = steps(chain.loader(seed=rank, on_error="skip"), lockstep=False)
except ss.ConfigError as error:
    results["seeds"] = str(error)

dist.barrier()
if rank != 2:
    store = default_store()
    store.set_timeout(datetime.timedelta(seconds=3))
    try:
        steps(ss.shards(uneven).keep().batch(3).loader(even="pad"), lockstep=False)
    except ss.StreamShardsError as error:
        results["absent"] = str(error)
(out / f"{rank}.json").write_text(json.dumps(results))
dist.barrier()
dist.destroy_process_group()
