"""DINO: a student learns to match its teacher on 2 large and 8 small views of each picture.

python examples/dino.py [SHARDS]
"""

import argparse
import itertools

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torchvision.models import resnet18

import streamshards as ss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="shards of pictures")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

LARGE, SMALL, BATCH = (224, 96, 64) if args.data else (64, 32, 8)
if args.data is None:
    import made_up

    args.data = made_up.shards()

colour = {"flip": 0.5, "jitter": 0.8, "grayscale": 0.2}
views = {
    "large": [
        ss.View(LARGE, scale=(0.32, 1), blur=1, **colour),
        ss.View(LARGE, scale=(0.32, 1), blur=0.1, solarize=0.2, **colour),
    ],
    "small": [ss.View(SMALL, scale=(0.05, 0.32), blur=0.5, **colour)] * 8,
}
pictures = ss.shards(args.data).shuffle(5000).repeat()
pipeline = pictures.decode_views(views).batch(BATCH).to("auto").normalize("imagenet")

torch.manual_seed(0)
student = resnet18(num_classes=256).to("cuda" if torch.cuda.is_available() else "cpu")
teacher = AveragedModel(student, multi_avg_fn=get_ema_multi_avg_fn(0.996))
optimizer, centre = torch.optim.AdamW(student.parameters(), 5e-4), 0


def outputs(model: torch.nn.Module, crops: torch.Tensor) -> torch.Tensor:
    """From batch x views x 3 x H x W to batch x views x 256."""
    return model(crops.flatten(0, 1)).unflatten(0, crops.shape[:2])


with pipeline.loader(seed=0) as loader:
    for step, batch in enumerate(itertools.islice(loader, args.steps), 1):
        with torch.no_grad():
            taught = outputs(teacher, batch["large"])
            targets = ((taught - centre) / 0.04).softmax(-1)
            centre = 0.9 * centre + 0.1 * taught.mean((0, 1))
        guesses = torch.cat([outputs(student, batch[name]) for name in views], 1)
        pairs = -torch.einsum("btk,bsk->ts", targets, (guesses / 0.1).log_softmax(-1)) / BATCH
        loss = (pairs.sum() - pairs.diagonal().sum()) / (pairs.numel() - 2)  # no view with itself
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        teacher.update_parameters(student)
        if step % 10 == 0 or step == args.steps:
            print(f"step {step}: loss {loss:.4f} on {tuple(batch['small'].shape)}")
