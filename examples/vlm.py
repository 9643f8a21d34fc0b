"""Fine-tunes a vision-language model on packed conversations with none, one or many pictures.

python examples/vlm.py [SHARDS]
"""

import argparse
import itertools

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import streamshards as ss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="shards with 0.jpg, 1.jpg, ... and a conversation")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
args = parser.parse_args()

LENGTH = 2048 if args.data else 192
if args.data is None:
    import made_up

    args.data = made_up.shards(made_up.conversation, 48)

processor = AutoProcessor.from_pretrained(args.model, do_image_splitting=False)
rows = (
    ss.shards(args.data)  # or ss.parquet, or ss.manifest
    .shuffle(2000)
    .repeat()
    .decode_images(max_pixels=512 * 512)
    .chat(processor, length=LENGTH)  # only the assistant's words get labels
    .pack(LENGTH, hold=16)
    .batch(1)
    .to("auto")
)

model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)
model.to("cuda" if torch.cuda.is_available() else "cpu").train()
model.get_encoder("image").requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
with rows.loader(seed=0, on_error="skip") as loader:  # a longer conversation is skipped
    for step, batch in enumerate(itertools.islice(loader, args.steps), 1):
        if step == 1:  # raises if this model lets the samples of a row see each other
            ss.testing.check_packing(model, batch)
        loss = model(**ss.model_inputs(model, batch)).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss:.4f} on {len(batch['__key__'][0])} conversations")
