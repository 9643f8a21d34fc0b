"""Trains with four lanes on any world size, resuming from OUT. With KILL_AT it dies at that update.

Each update's loss over the global batch goes to OUT/losses.
"""

import gc
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import streamshards as ss

LANES, BATCH = 4, 2


def train(data, out, kill_at=0):
    pipeline = ss.shards(data).shuffle(8, open_shards=2).decode_image(8, crop="random", flip=True)
    pipeline = pipeline.batch(BATCH).normalize("clip")
    torch.manual_seed(0)
    network, updates, total = torch.nn.Linear(3 * 8 * 8, 1), 0, torch.zeros(())
    with pipeline.loader(seed=1, lanes=LANES, on_error="skip", workers=1) as loader:
        if (out / "saved.pt").exists():
            weights, states, updates = torch.load(out / "saved.pt")
            network.load_state_dict(weights)
            loader.load_state_dict(states)
        while loader.epoch < 2:
            for step, batch in enumerate(loader, 1):
                errors = (network(batch["image"].flatten(1))[:, 0] - 1).square()
                loss = (errors * batch["__valid__"]).sum() / (LANES * BATCH)
                loss.backward()
                total += loss.detach()
                if step % (LANES // loader.world_size):
                    continue
                for tensor in (total, network.weight.grad, network.bias.grad):
                    if dist.is_initialized():
                        dist.all_reduce(tensor)
                if (updates := updates + 1) == kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                for weight in network.parameters():
                    weight.data -= 1e-3 * weight.grad
                network.zero_grad()
                saved = network.state_dict(), ss.gather_states(loader), updates
                if loader.rank == 0:
                    torch.save(saved, out / "saved.pt")
                    with open(out / "losses", "a") as log:
                        print(float(total), file=log)
                total.zero_()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(sys.argv[1], Path(sys.argv[2]), int(os.environ.get("KILL_AT", 0)))
    dist.destroy_process_group()
    gc.collect()  # gloo's threads must end before Python does
