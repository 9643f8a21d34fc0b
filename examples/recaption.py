"""Captions pictures, scores the captions, keeps the best 30% and mixes them with the alt-text.

python examples/recaption.py [SHARDS] [--server URL --model NAME]

Each job can be killed and run again, also under torchrun.
"""

import argparse
import itertools

import numpy as np

import streamshards as ss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="shards of pictures with alt-text")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--server", help="of chat completions (default: a small local model)")
parser.add_argument("--model")
args = parser.parse_args()

if args.data is None:
    import made_up

    args.data = made_up.shards(count=10)

summary = ss.caption(
    args.data, "captions/", server=args.server, model=args.model, max_new_tokens=64
)
print(f"{summary.captions} new captions, flagged: {summary.flags}")
ss.score(args.data, "scores/", captions="captions/", format="parquet")

# A million scores tell the quantile of a billion well enough.
rows = ss.parquet("scores/", columns=["caption_score"]).shuffle().take(1_000_000)
with rows.loader(rank=0, world_size=1) as loader:
    least = np.quantile([row["caption_score"] or 0 for row in loader], 0.7)

best = (
    ss.shards(args.data)
    .shuffle(5000)
    .join("captions/", missing="drop")
    .join("scores/", missing="drop")
    .filter(lambda sample: (sample["caption_score"] or 0) >= least, name="low score")
    .alt_text(missing="empty")
    .choose(
        {"text": 0.5, "caption": 0.5}, out="text"
    )  # anew in each epoch, and never a flagged one
    .decode_image(224)
    .tokenize("bytes", length=128)
    .batch(2)
)
with best.loader(seed=0, on_error="skip") as loader:
    for step, batch in enumerate(itertools.islice(loader, args.steps), 1):
        print(f"step {step}: {batch['text']}")  # train here
    print(f"removed: {dict(loader.stats()['removed'])}")
