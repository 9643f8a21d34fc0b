"""A language model under FSDP, with tensor parallelism if you ask for it.

torchrun --nproc-per-node 2 examples/fsdp.py [SHARDS] [--tensor-parallel 2]
"""

import argparse
import itertools

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import streamshards as ss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="shards with text")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--tensor-parallel", type=int, default=1)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
shape = dist.get_world_size() // args.tensor_parallel, args.tensor_parallel
mesh = dist.init_device_mesh(device, shape, mesh_dim_names=("data", "tensor"))
if args.data is None:
    import made_up

    if dist.get_rank() == 0:
        made_up.shards()
    dist.barrier()
    args.data = made_up.shards()

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes))
for layer in model.model.layers:
    columns = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
    if args.tensor_parallel > 1:
        parallelize_module(layer.mlp, mesh["tensor"], columns | {"down_proj": RowwiseParallel()})
    fully_shard(layer, mesh=mesh["data"])
fully_shard(model, mesh=mesh["data"])
optimizer = torch.optim.AdamW(model.parameters(), 3e-3, foreach=False)

rows = (
    ss.shards(args.data)
    .shuffle(5000)
    .repeat()
    .alt_text()
    .tokenize("bytes", length=128)
    .map(lambda sample: sample | {"labels": sample["input_ids"]})
    .pack(128, fields=["input_ids", "labels"])
    .batch(4)
    .to("auto")
)
# The data is split over this group alone, so the ranks of one replica get the same batches.
with rows.loader(seed=0, group=mesh["data"].get_group()) as loader:
    for step, batch in enumerate(itertools.islice(loader, args.steps), 1):
        loss = model(**ss.model_inputs(model, batch)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step == args.steps:
            first = batch["__key__"][0][0]
            print(
                f"step {step}, rank {dist.get_rank()}: loss {loss:.4f} from key {first}\n", end=""
            )
dist.destroy_process_group()
