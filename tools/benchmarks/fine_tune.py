"""Fine-tunes a model on packed conversations: unbroken, and then killed and resumed.

    python tools/benchmarks/fine_tune.py MODEL FOLDER LENGTH

The shards are in FOLDER/data. Each run is a forked child, so the imports are paid once.
"""

import contextlib
import json
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import streamshards as ss
from streamshards.adapters.trainer import Trainer

STEPS, SAVED_AT, KILLED_AT = 4, 2, 3


def conversations(name: str, folder: Path, length: int) -> ss.Pipeline:
    processor = transformers.AutoProcessor.from_pretrained(name)
    processor.image_processor.do_image_splitting = False  # 17 tiles a picture are too slow on a CPU
    samples = ss.shards(folder / "data").shuffle(100).decode_images(max_pixels=1_000_000)
    return samples.chat(processor, length=length)


def load(name: str) -> Any:
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
    return model


def train(name: str, folder: Path, length: int, run: str) -> None:
    class Log(transformers.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
            if "loss" in logs:
                with open(folder / f"{run}.log", "a") as log:
                    print(logs["loss"], file=log)
            if run == "killed" and state.global_step == KILLED_AT:
                os.kill(os.getpid(), signal.SIGKILL)

    args = transformers.TrainingArguments(
        folder / "checkpoints",
        max_steps=STEPS,
        save_strategy="steps" if run == "killed" else "no",
        save_steps=SAVED_AT,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    loader = conversations(name, folder, length).pack(length).batch(1).loader()
    trainer = Trainer(load(name), args, loader=loader, callbacks=[Log()])
    with contextlib.redirect_stdout(sys.stderr):
        trainer.train(resume_from_checkpoint=run == "resumed")


def first_row(name: str, folder: Path, length: int) -> dict[str, Any]:
    """Its samples go through the model one by one, as the processor gave them."""
    model, samples = load(name), conversations(name, folder, length)
    with samples.pack(length).batch(1).loader() as loader:
        batches = [batch for batch, _ in zip(loader, range(STEPS))]
    ss.testing.check_packing(model, batches[0])
    total = count = 0
    with samples.subset(batches[0]["__key__"][0]).loader() as loader, torch.no_grad():
        for sample in loader:
            tensors = {field: value for field, value in sample.items() if torch.is_tensor(value)}
            inputs = {field: x[None] if x.dim() == 1 else x for field, x in tensors.items()}
            labels = int((sample["labels"] != -100).sum())
            total, count = total + model(**inputs).loss.item() * labels, count + labels
    pictures = [list(map(len, batch["images"][0])) for batch in batches]
    return {"pictures of each row's samples": pictures, "first loss, unpacked": total / count}


def compare(name: str, folder: Path, length: int) -> dict[str, Any]:
    exits, losses = {}, {}
    for run in ("whole", "killed", "resumed"):
        (folder / f"{run}.log").unlink(missing_ok=True)
        child = multiprocessing.get_context("fork").Process(
            target=train, args=(name, folder, length, run)
        )
        child.start()
        child.join()
        exits[run] = child.exitcode
        losses[run] = list(map(float, (folder / f"{run}.log").read_text().split()))
    shutil.rmtree(folder / "checkpoints")
    return {
        "losses": losses["whole"],
        "exit of the killed run": exits["killed"],
        "losses after the resume": losses["resumed"],
        **first_row(name, folder, length),
    }


if __name__ == "__main__":
    print(json.dumps(compare(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))))
