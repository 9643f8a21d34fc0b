"""Cleans a crawl, balances it over a list of concepts, and writes shuffled shards.

python examples/clean_crawl.py [SHARDS] [--concepts FILE] [--most 20000]

The balancing is that of MetaCLIP (Xu and others, "Demystifying CLIP Data", 2023). A text counts
for each concept that it names. A concept with more than `most` texts keeps each with the chance
most / count, and a sample stays if any of its concepts keeps it.
"""

import argparse
import re
from collections import Counter
from pathlib import Path

import numpy as np

import streamshards as ss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="shards of pictures with alt-text")
parser.add_argument("--concepts", type=Path, help="one to a line (default: every word)")
parser.add_argument("--most", type=int, help="the texts that a concept keeps (default: 20,000)")
parser.add_argument("--against", help="a test set, whose pictures are left out")
args = parser.parse_args()

concepts = args.concepts and set(args.concepts.read_text("utf-8-sig").lower().splitlines())
most = args.most or (20_000 if args.data else 30)
if args.data is None:
    import made_up

    args.data, concepts = made_up.shards(made_up.crawled), concepts or set(made_up.SHAPES)
    args.against = args.against or made_up.shards(count=4)


def with_concepts(sample: dict) -> dict:
    words = re.findall(r"\w+", sample["text"].lower())
    if concepts:  # which may have up to three words
        runs = (" ".join(words[at : at + n]) for n in (1, 2, 3) for at in range(len(words)))
        words = concepts.intersection(runs)
    return sample | {"concepts": sorted(set(words))}


def balanced(sample: dict, rng: np.random.Generator) -> dict | None:
    is_kept = any(rng.random() < most / counts[concept] for concept in sample["concepts"])
    return sample if is_kept else None


ss.dedup(args.data, "dups/", against=args.against)
sound = (
    ss.shards(args.data)
    .image_info()
    .filter(lambda s: min(s["width"], s["height"]) >= 200, name="too small")
    .join("dups/", missing="drop")  # a picture that does not decode has no row
    .filter(lambda s: s["duplicate_of"] is None, name="duplicate")
    .filter(lambda s: s["matches"] is None, name="in the test set")
    .alt_text(missing="empty")
    .map(with_concepts)
)
with sound.loader(rank=0, world_size=1, on_error="skip") as loader:
    counts = Counter(concept for sample in loader for concept in sample["concepts"])
print(f"before: {counts.most_common(5)}")

kept = sound.map(balanced, rng=True).decode_image(512, crop="fit").encode_image("jpeg", quality=90)
summary = ss.export(kept, "clean/", shuffle=True, shard_samples=10_000)
print(f"{summary.rows} samples written, removed: {dict(summary.removed)}")
after = Counter(x for sample in ss.shards("clean/").decode() for x in sample["json"]["concepts"])
print(f"after: {after.most_common(5)}")
