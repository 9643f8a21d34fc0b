"""The whole fast path against a plain loop of tarfile, Pillow and the tokenizer."""

import io
import json
import sys
import tarfile

import pytest
import torch
from helpers import GPT2, ROOT, piped, psnr, succeed
from PIL import Image
from torchvision import transforms

import streamshards as ss

TRANSFORM = transforms.Compose(
    [
        transforms.Resize(224, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(224),
        transforms.PILToTensor(),
    ]
)


@pytest.mark.parametrize("corpus", ["small", "web"])
def test_keys_tokens_and_pixels(corpus, tmp_path):
    from transformers import AutoTokenizer

    succeed(
        [
            sys.executable,
            ROOT / "tools/benchmarks/corpus.py",
            corpus,
            tmp_path,
            "--shards=2",
            "--per-shard=24",
        ]
    )
    tokenizer = AutoTokenizer.from_pretrained(GPT2, padding_side="left", pad_token="<|endoftext|>")
    keys, images, texts = [], [], []
    for path in sorted(tmp_path.glob("*/*.tar")):
        with tarfile.open(path) as archive:
            for member in archive:
                data = archive.extractfile(member).read()
                if member.name.endswith(".jpeg"):
                    keys.append(member.name[2:-5])
                    images.append(TRANSFORM(Image.open(io.BytesIO(data)).convert("RGB")))
                else:
                    texts.append("; ".join(dict.fromkeys(t for _, t in json.loads(data)["texts"])))
    tokens = tokenizer(
        texts, padding="max_length", truncation=True, max_length=128, return_tensors="pt"
    )
    for spec, fast in [
        (tmp_path, False),
        (piped(ss.list_shards(tmp_path)), False),
        (tmp_path, True),
    ]:
        (batch,) = (
            ss.shards(spec)
            .decode_image(224, fast=fast)
            .alt_text()
            .tokenize(GPT2, length=128)
            .batch(99)
        )
        assert batch["__key__"] == keys
        assert all(
            torch.equal(batch[name], tokens[name]) for name in ("input_ids", "attention_mask")
        )
        assert min(map(psnr, batch["image"], images)) >= (35 if fast else 50)
