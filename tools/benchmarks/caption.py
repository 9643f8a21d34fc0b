"""The caption job beside a plain loop of the same processor, model, prompts and batch size."""

import io
import tarfile
import tempfile
from typing import Any
from unittest import mock

import torch
from PIL import Image

import streamshards as ss
from streamshards.jobs.caption.local.huggingface import HuggingFaceCaptioner
from streamshards.jobs.caption.prompts import PROMPT

from .measuring import FOLDER, corpus, race, ratio

IMAGES, BATCH, NEW_TOKENS = 16, 4, 24


def plain_loop(shards: list[str], processor: Any, network: Any) -> int:
    captions = []
    for shard in shards:
        with tarfile.open(shard) as tar:
            files = [tar.extractfile(member).read() for member in tar]  # type: ignore[union-attr]
        for start in range(0, len(files), 2 * BATCH):
            part = files[start : start + 2 * BATCH]
            images = [[Image.open(io.BytesIO(data)).convert("RGB")] for data in part[::2]]
            prompts = [PROMPT.format(alt=data.decode()) for data in part[1::2]]
            contents = [[{"type": "image"}, {"type": "text", "text": text}] for text in prompts]
            chats = [[{"role": "user", "content": content}] for content in contents]
            texts = processor.apply_chat_template(chats, add_generation_prompt=True)
            inputs = processor(images=images, text=texts, padding=True, return_tensors="pt")
            with torch.inference_mode():
                output = network.generate(**inputs.to(network.device), max_new_tokens=NEW_TOKENS)
            captions += processor.batch_decode(output[:, inputs["input_ids"].shape[1] :])
    return len(captions)


def measure() -> dict[str, Any]:
    captioner = HuggingFaceCaptioner()
    captioner.load()
    waits = []

    def borrow(other: HuggingFaceCaptioner) -> None:
        vars(other).update(vars(captioner) | vars(other))

    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        source = ss.shards(corpus("small")).alt_text().take(IMAGES).rename(txt="text")
        shards = ss.write(
            source.keep("jpeg", "txt"), f"{scratch}/shards", shard_samples=IMAGES // 2
        )

        def job() -> int:
            out = f"{scratch}/{len(waits)}"
            options = {"prompt": PROMPT, "max_new_tokens": NEW_TOKENS, "batch_size": BATCH}
            # Both sides use the one model that is loaded, so that neither is timed loading it.
            with mock.patch.object(HuggingFaceCaptioner, "load", borrow):
                summary = ss.caption(shards, out, progress=False, **options)
            waits.append(summary.waited_for_data / summary.seconds)
            return summary.captions

        rates = race(
            {
                "job": job,
                "plain": lambda: plain_loop(shards, captioner.processor, captioner.network),
            },
            2,
        )
    return {
        "images/s": rates,
        "job over plain": ratio(rates, "job", "plain"),
        "largest share of time waiting for data": round(max(waits), 4),
    }
