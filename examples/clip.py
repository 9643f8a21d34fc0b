"""CLIP on any number of GPUs, with a checkpoint and a validation pass.

torchrun --nproc-per-node 2 examples/clip.py [SHARDS]

Kill it and run it again, on 1, 2 or 4 ranks: it goes on with the same global batches.
"""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
from transformers import CLIPConfig, CLIPModel

import streamshards as ss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="pictures and text; the last shard is for validation")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--checkpoint", default="clip.pt")
args = parser.parse_args()

LANES, BATCH, SIZE = 4, 16, 64  # a global batch is one batch of each lane
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
if args.data is None:
    import made_up

    if rank == 0:
        made_up.shards()
    dist.barrier()
    args.data = made_up.shards()
*training, validation = ss.list_shards(args.data)


def batches(samples: ss.Pipeline) -> ss.Pipeline:
    tokens = samples.alt_text().tokenize("bytes", length=32, side="right")
    return tokens.batch(BATCH).to(device).normalize("clip")


def losses(model: torch.nn.Module, batch: dict) -> torch.Tensor:
    """One for each real sample. A short batch is filled with repeats, which are no negatives."""
    real = batch["__valid__"].to(device)
    ends = batch["input_ids"].scatter(1, batch["attention_mask"].sum(1, True).clamp(max=31), 256)
    logits = model(input_ids=ends, pixel_values=batch["image"]).logits_per_image[real][:, real]
    return -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal() / 2


torch.manual_seed(0)
tower = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
text = {"vocab_size": 257, "bos_token_id": 0, "eos_token_id": 256, "num_attention_heads": 4}
vision = {"image_size": SIZE, "patch_size": 16, "num_attention_heads": 4}
clip = CLIPModel(CLIPConfig(text_config=tower | text, vision_config=tower | vision)).to(device)
model = torch.nn.parallel.DistributedDataParallel(clip)
optimizer = torch.optim.AdamW(model.parameters(), 5e-4)

pictures = ss.shards(training).shuffle(5000).decode_image(SIZE, crop="random", scale=(0.8, 1))
with batches(pictures.repeat()).loader(seed=0, lanes=LANES, on_error="skip") as loader:
    done = 0
    if os.path.exists(args.checkpoint):
        saved = torch.load(args.checkpoint, device)
        clip.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        done = saved["step"]
    stream = iter(loader)
    for step in range(done + 1, args.steps + 1):
        total = torch.zeros((), device=device)
        for left in reversed(range(LANES // world_size)):
            with model.no_sync() if left else contextlib.nullcontext():
                loss = losses(model, next(stream)).sum() / (LANES * BATCH)
                (loss * world_size).backward()  # DDP takes the mean over ranks
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0 or step == args.steps:
            dist.all_reduce(total)
            states = ss.gather_states(loader)  # every rank calls it
            if rank == 0:
                saved = {"model": clip.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(saved | {"loader": states, "step": step}, "partial.pt")
                os.replace("partial.pt", args.checkpoint)
                print(f"step {step}: loss {total:.4f}", flush=True)

# Each sample comes once over all ranks, so sum over the ranks and then divide.
sums = torch.zeros(2, device=device)
with torch.no_grad(), batches(ss.shards(validation).decode_image(SIZE)).loader() as loader:
    for batch in loader:
        each = losses(clip.eval(), batch)
        sums += torch.tensor([each.sum(), len(each)], device=device)
dist.all_reduce(sums)
if rank == 0:
    print(f"validation: loss {sums[0] / sums[1]:.4f} over {sums[1]:.0f} samples")
dist.destroy_process_group()
