"""Finds the samples behind a loss spike from a checkpoint, shows them, and goes on without them.

python examples/loss_spike.py [SHARDS]
"""

import argparse
import copy
import itertools
from collections.abc import Iterator

import torch
from torchvision.utils import save_image

import streamshards as ss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="shards of pictures")
parser.add_argument("--steps", type=int, default=30, help="before the checkpoint, and after it")
args = parser.parse_args()

if args.data is None:
    import made_up
    from PIL import Image

    def with_noise(number: int) -> dict:
        noise = Image.effect_noise((32, 32), 400).convert("RGB")
        return made_up.picture(number) | ({"jpg": noise} if number % 100 == 42 else {})

    args.data = made_up.shards(with_noise)

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4), torch.nn.ConvTranspose2d(8, 3, 4, 4))
optimizer = torch.optim.Adam(model.parameters(), 0.02)


def train(checkpoint: dict | None, without: list, steps: int) -> Iterator[tuple]:
    """Yields the loader, each batch, and the loss of each of its samples."""
    samples = ss.shards(args.data).shuffle(5000).repeat().subset(without, exclude=True)
    with samples.decode_image(32).batch(8).normalize(0.5, 0.5).loader(seed=0) as loader:
        if checkpoint:
            for part, state in zip((model, optimizer, loader), copy.deepcopy(checkpoint)):
                part.load_state_dict(state)
        for batch in itertools.islice(loader, steps):
            losses = (model(batch["image"]) - batch["image"]).square().mean((1, 2, 3))
            optimizer.zero_grad()
            losses.mean().backward()
            optimizer.step()
            yield loader, batch, losses.detach()


# The run: it saves a checkpoint, goes on, and logs only the loss of each step.
for loader, _, _ in train(None, [], args.steps):
    checkpoint = copy.deepcopy([part.state_dict() for part in (model, optimizer, loader)])
log = torch.tensor([losses.mean() for _, _, losses in train(checkpoint, [], args.steps)])
spike = int(log.argmax()) + 1
print(f"step {spike} after the checkpoint: loss {log.max():.4f}, usually {log.median():.4f}")

# The same checkpoint gives the same batches, crops and draws, so the spike comes again.
*_, (_, batch, losses) = train(checkpoint, [], spike)
print(f"again: loss {losses.mean():.4f}")
worst = (losses > 3 * losses.median()).nonzero()[:, 0].tolist() or [int(losses.argmax())]
suspects = [(batch["__url__"][n], batch["__key__"][n]) for n in worst]
save_image(batch["image"][worst], "spike.png", normalize=True, value_range=(-1, 1))
print(f"spike.png shows {[key for _, key in suspects]}")

# A state loads whatever ids the subset is given.
keys = [key for _, batch, _ in train(checkpoint, suspects, args.steps) for key in batch["__key__"]]
print(f"without them: {len(keys)} samples, {sum(key in keys for _, key in suspects)} suspects")
