"""Diffusion on aspect buckets. A job encodes each picture once, and training reads the latents.

python examples/diffusion.py [SHARDS]
"""

import argparse
import itertools
from pathlib import Path

import torch
from torch import nn

import streamshards as ss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="shards of pictures")
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()

if args.data is None:
    import made_up

    args.data = made_up.shards()
device = "cuda" if torch.cuda.is_available() else "cpu"
latents = f"latents/{Path(args.data).name}"

torch.manual_seed(0)
encoder = nn.Conv2d(3, 4, 8, stride=8).to(device)  # put your autoencoder here


@torch.no_grad()
def encode(batch: dict) -> dict:
    sizes = torch.cat([batch["original_size"], batch["crop_top_left"]], 1)  # as SDXL takes them
    return {"latent": encoder(batch["image"]).half(), "sizes": sizes, "bucket": batch["bucket"]}


# The job can be killed, and passes over the shards that are done.
pictures = ss.shards(args.data).decode_image(buckets=ss.aspect_buckets(128 * 128, step=16))
batches = pictures.batch(16, by="bucket").to("auto").normalize(0.5, 0.5)
summary = ss.annotate(batches, encode, latents, format="parquet", settings={"encoder": 1})
print(f"{summary.rows} pictures encoded, {summary.already_done} shards were done before")

# The latents are read alone. For the text too, use ss.shards(...).join(latents, arrays=True).
pipeline = (
    ss.parquet(latents)
    .shuffle(5000)
    .repeat()
    .map(lambda row: row | {name: torch.tensor(row[name]) for name in ("latent", "sizes")})
    .batch(16, by="bucket")
    .to("auto")
)
denoiser = nn.Sequential(nn.Conv2d(9, 64, 3, padding=1), nn.GELU(), nn.Conv2d(64, 4, 3, padding=1))
optimizer = torch.optim.AdamW(denoiser.to(device).parameters(), 3e-3)
with pipeline.loader(seed=0) as loader:
    for step, batch in enumerate(itertools.islice(loader, args.steps), 1):
        clean = batch["latent"]
        noise, time = torch.randn_like(clean), torch.rand(len(clean), 1, 1, 1, device=device)
        hints = torch.cat([time, batch["sizes"][:, :, None, None] / 1024], 1)
        noisy = torch.lerp(clean, noise, time)
        guess = denoiser(torch.cat([noisy, hints.expand(-1, -1, *clean.shape[2:])], 1))
        errors = (guess - (noise - clean)).square().mean((1, 2, 3))
        loss = errors[batch["__valid__"]].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0 or step == args.steps:
            print(f"step {step}: loss {loss:.4f} on {tuple(clean.shape)}")
