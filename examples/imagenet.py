"""An ImageNet recipe: a random crop, a flip, RandAugment and mixup.

python examples/imagenet.py [SHARDS]
"""

import argparse
import itertools

import numpy as np
import torch
from torchvision.models import resnet18
from torchvision.transforms import v2

import streamshards as ss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="shards with a picture and a .cls for each sample")
parser.add_argument("--steps", type=int, default=60)
args = parser.parse_args()

SIZE, BATCH, CLASSES = (224, 256, 1000) if args.data else (64, 32, 4)
if args.data is None:
    import made_up

    args.data = made_up.shards()


def mixup(batch: dict, rng: np.random.Generator) -> dict:
    """Blends each picture, and its label, with its neighbour in the batch."""
    share = rng.beta(0.2, 0.2)
    labels = torch.nn.functional.one_hot(batch["cls"], CLASSES).float()
    blends = {"image": batch["image"], "labels": labels}
    return batch | {name: share * x + (1 - share) * x.roll(1, 0) for name, x in blends.items()}


pipeline = (
    ss.shards(args.data)
    .shuffle(5000)
    .repeat()
    .decode()  # reads the .cls
    .decode_image(SIZE, crop="random", flip=True, transform=v2.RandAugment())
    .batch(BATCH)
    .to("auto")
    .normalize("imagenet")
    .map(mixup, rng=True)  # after `to`, so on the GPU. Its draws replay after a resume.
)

torch.manual_seed(0)
model = resnet18(num_classes=CLASSES).to("cuda" if torch.cuda.is_available() else "cpu")
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
with pipeline.loader(seed=0) as loader:
    for step, batch in enumerate(itertools.islice(loader, args.steps), 1):
        loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0 or step == args.steps:
            print(f"step {step}: loss {loss:.4f} on {tuple(batch['image'].shape)}")
