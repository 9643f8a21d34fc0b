"""The corpora and the tokenizer of the GPU benchmark, made with no network and on all cores."""

import os
import random
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from .corpus import WORDS, photographs, write_corpus

KINDS = ("small", "web")


def pictures() -> tuple[str, list[Image.Image]]:
    try:
        return "photographs", photographs()
    except ImportError:
        noise = np.random.default_rng(0).integers(0, 256, (4, 64, 64, 3), np.uint8)
        return "blurred noise", [Image.fromarray(each).resize((512, 512)) for each in noise]


def write_inputs(folder: Path, different: int, shards: int, per_shard: int) -> str:
    """Further shards are links to the `different` ones. Returns what the pictures show."""
    shown, photos = pictures()
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = [
            pool.submit(write_corpus, kind, folder / f"{kind}-{seed}", 1, per_shard, seed, photos)
            for kind in reversed(KINDS)
            for seed in range(different)
        ]
        for job in jobs:
            job.result()
    for kind in KINDS:
        (folder / kind).mkdir()
        for number in range(shards):
            original = folder / f"{kind}-{number % different}/0/0.tar"
            os.link(original, folder / f"{kind}/{number:03}.tar")
    write_tokenizer(folder / "tokenizer")
    return shown


def write_tokenizer(folder: Path) -> None:
    """Byte-level BPE, as GPT-2's is, learnt from the words of the corpora."""
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    rng, learner = random.Random(0), ByteLevelBPETokenizer()
    texts = (" ".join(rng.choices(WORDS, k=12)) for _ in range(500))
    learner.train_from_iterator(texts, special_tokens=["<|endoftext|>"], show_progress=False)
    learnt = Tokenizer.from_str(learner.to_str())
    PreTrainedTokenizerFast(tokenizer_object=learnt).save_pretrained(folder)
