"""Trains for an epoch under one framework, resuming from OUT. With KILL_AT it dies at that step.

Each step's keys go to OUT/log.RUN.RANK. A step counts only once a checkpoint holds it.
"""

import gc
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import keys

import streamshards as ss

framework, data, out, run = sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4]
rank, kill_at = int(os.environ["RANK"]), int(os.environ.get("KILL_AT", 0))
SAVE_EVERY = 3
pipeline = ss.shards(data).shuffle(8, open_shards=2).decode_image(8).batch(2).normalize("clip")
options = {"seed": 1, "on_error": "skip", "workers": 1}


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3 * 8 * 8, 1)

    def forward(self, image):
        return (self.linear(image.flatten(1))[:, 0] - 1).square()


def loss_of(network, batch, step):
    with open(out / f"log.{run}.{rank}", "a") as log:
        print(json.dumps([step, keys([batch])]), file=log)
    if step == kill_at:
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    return (network(batch["image"]) * batch["__valid__"]).mean()


def with_ddp():
    dist.init_process_group("gloo")
    network, step = torch.nn.parallel.DistributedDataParallel(Network()), 0
    optimizer = torch.optim.SGD(network.parameters(), 1e-3)
    with pipeline.loader(**options) as loader:
        if (out / "saved.pt").exists():
            saved = torch.load(out / "saved.pt")
            network.load_state_dict(saved["network"])
            loader.load_state_dict(saved["data"])
            step = saved["step"]
        for batch in loader:
            step += 1
            optimizer.zero_grad()
            loss_of(network, batch, step).backward()
            optimizer.step()
            if step % SAVE_EVERY == 0:
                saved = {
                    "network": network.state_dict(),
                    "data": ss.gather_states(loader),
                    "step": step,
                }
                if rank == 0:
                    torch.save(saved, out / "saved.pt")


def with_accelerate():
    from accelerate import Accelerator

    from streamshards.adapters.accelerate import Resumable

    accelerator, network = Accelerator(cpu=True), Network()
    batches = Resumable(pipeline.loader(**options))
    optimizer = torch.optim.SGD(network.parameters(), 1e-3)
    network, optimizer, batches = accelerator.prepare(network, optimizer, batches)
    accelerator.register_for_checkpointing(batches)
    done = max((int(path.name) for path in out.glob("saved/*")), default=0)
    if done:
        accelerator.load_state(out / f"saved/{done}")
    for step, batch in enumerate(batches, done + 1):
        optimizer.zero_grad()
        accelerator.backward(loss_of(network, batch, step))
        optimizer.step()
        if step % SAVE_EVERY == 0:
            accelerator.save_state(out / f"saved/{step}")
    accelerator.end_training()


def with_lightning():
    import lightning

    from streamshards.adapters.lightning import Feed

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network()

        def training_step(self, batch):
            return loss_of(self.network, batch, self.global_step + 1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    feed = Feed(pipeline, **options)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        out / "saved", every_n_train_steps=SAVE_EVERY
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy="ddp",
        max_epochs=1,
        logger=False,
        callbacks=[feed, saver],
    )
    trainer.fit(Module(), feed, ckpt_path=next(out.glob("saved/*.ckpt"), None))


def with_trainer():
    import transformers

    from streamshards.adapters.trainer import Trainer

    class OneEpoch(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            control.should_training_stop = True

    class Logging(Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss_of(model, inputs, self.state.global_step + 1)

    # On several CPU ranks, transformers 4.57 loads its optimizer to "cpu:0", which torch refuses.
    torch.serialization.register_package(
        99, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
    )
    args = transformers.TrainingArguments(
        out / "saved", max_steps=999, save_steps=SAVE_EVERY, use_cpu=True, ddp_backend="gloo"
    )
    trainer = Logging(Network(), args, loader=pipeline.loader(**options), callbacks=[OneEpoch()])
    trainer.train(resume_from_checkpoint=any(out.glob("saved/checkpoint-*")))


globals()[f"with_{framework}"]()
# torch aborts if one of gloo's threads frees a tensor while Python ends, so they must end first.
if dist.is_initialized():
    dist.destroy_process_group()
gc.collect()
