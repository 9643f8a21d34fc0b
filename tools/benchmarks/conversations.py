"""Packed conversations for SmolVLM: speed beside `datasets`, how full rows are, and memory."""

import dataclasses
import functools
import itertools
import os
import random
import time
from collections.abc import Iterator
from typing import Any

import torch

import streamshards as ss
from streamshards.contracts.recipe import Recipe
from streamshards.operators.best_fit import BestFit

from . import corpus
from .measuring import CORES, FOLDER, race, ratio
from .memory import peak_megabytes

MODEL, LENGTH, ROWS = "HuggingFaceTB/SmolVLM-256M-Instruct", 4096, 2
TIMED, MANY = 240, 3600  # samples. The many fill the shuffle buffer and the pool.
SAMPLES_IN_A_BATCH = 6  # about as many as the packed rows hold


def samples(count: int, pictures: tuple[int, ...] = (0, 0, *[1] * 7, 3)) -> Iterator[Any]:
    """As FineVision has them, with one to three rounds and the pictures of the `web` corpus."""
    rng, photos = random.Random(0), corpus.photographs()
    sizes = [corpus.pick_size("web", rng) for _ in range(min(count, 200))]
    files = [corpus.encode(corpus.mosaic(photos, size, rng), "web", rng) for size in sizes]

    def words(median: int) -> str:
        count = min(120, round(median * rng.lognormvariate(0, 1))) + 1
        return " ".join(rng.choices(corpus.WORDS, k=count))

    for _ in range(count):
        texts = [{"user": words(8), "assistant": words(25)} for _ in range(rng.randint(1, 3))]
        chosen = rng.sample(files, number := rng.choice(pictures))
        yield {"images": chosen, "texts": texts[: 1 if number > 1 else None]}


def tables(count: int) -> list[str]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not (folder := FOLDER / f"conversations-{count}").exists():
        (partial := folder.with_suffix(".partial")).mkdir(exist_ok=True)
        rows = [
            row | {"images": [{"bytes": each, "path": "a.jpg"} for each in row["images"]]}
            for row in samples(count)
        ]
        for n in range(parts := 2 * CORES):
            table = pa.Table.from_pylist(rows[n::parts])
            pq.write_table(table, partial / f"{n}.parquet", 50, use_dictionary=False)
        partial.rename(folder)
    return sorted(map(str, folder.iterdir()))


def pipeline(count: int) -> ss.Pipeline:
    decoded = ss.parquet(tables(count)).shuffle(2000).decode_images(max_pixels=1_000_000)
    return decoded.chat(MODEL, length=LENGTH).pack(LENGTH).batch(ROWS)


def model_without_weights() -> Any:
    from transformers import AutoConfig, AutoModelForImageTextToText

    with torch.device("meta"):
        return AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(MODEL))


def ours(rows: ss.Pipeline, model: Any) -> int:
    with rows.loader() as loader:
        for batch in loader:
            ss.model_inputs(model, batch)
    return int(loader.stats()["delivered"])


def collate(processor: Any, rows: list[Any]) -> Any:
    """As the recipes of transformers do it. All text is trained on, which is less work."""
    prompts, images = [], []
    for row in rows:
        messages = [
            {"role": role, "content": [{"type": "text", "text": turn[role]}]}
            for turn in row["texts"]
            for role in ("user", "assistant")
        ]
        messages[0]["content"][:0] = [{"type": "image"}] * len(row["images"])
        prompts.append(processor.apply_chat_template(messages))
        images.append(row["images"])
    batch = processor(images if any(images) else None, prompts, padding=True, return_tensors="pt")
    is_text = batch["attention_mask"].bool() & (batch["input_ids"] != processor.image_token_id)
    return {**batch, "labels": batch["input_ids"].masked_fill(~is_text, -100)}


def peer(size: int) -> Any:
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    import datasets
    from transformers import AutoProcessor

    rows = datasets.load_dataset("parquet", data_files=tables(TIMED), split="train", streaming=True)
    rows = rows.cast_column("images", datasets.List(datasets.Image()))
    join = functools.partial(collate, AutoProcessor.from_pretrained(MODEL))
    loader = torch.utils.data.DataLoader(rows, size, num_workers=CORES, collate_fn=join)
    return lambda: sum(len(batch["input_ids"]) for batch in loader)


def speed() -> dict[str, float]:
    runners = {
        "streamshards": functools.partial(ours, pipeline(TIMED), model_without_weights()),
        "datasets": peer(SAMPLES_IN_A_BATCH),
        "datasets, one sample a batch": peer(1),  # which pads nothing
    }
    rates = race(runners, rounds=1)
    return {
        **rates,
        "over datasets": ratio(rates, "streamshards", "datasets"),
        "over one sample a batch": ratio(rates, "streamshards", "datasets, one sample a batch"),
    }


def packing() -> dict[str, float]:
    """A whole epoch of the many, with its last rows. No pixel is made, since that takes minutes."""
    origin, (*stages, chat, pack, _) = pipeline(MANY)._recipe
    chats = ss.Pipeline(Recipe(origin, (*stages, dataclasses.replace(chat, defers_pixels=True))))
    choose = BestFit(LENGTH, "input_ids", pack.hold, has_pixels=True)
    with chats.keep("input_ids").apply(choose, elastic=True).loader() as loader:
        filled = [sum(len(sample["input_ids"]) for sample in row) for row in loader]
    return {"share of the rows that is filled": round(sum(filled) / len(filled) / LENGTH, 4)}


def measure() -> dict[str, Any]:
    tables(MANY)
    return {"speed": speed(), "packing": packing(), "peak MB": peak_megabytes(module=__name__)}


if __name__ == "__main__":  # beside a slow training step, which lets every queue fill
    network = model_without_weights()
    with pipeline(MANY).loader() as loader:
        for batch in itertools.islice(loader, 10):
            inputs = ss.model_inputs(network, batch)
            time.sleep(3)
            del inputs
