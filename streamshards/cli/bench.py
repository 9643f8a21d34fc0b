"""Time a training pipeline on your own shards, and name the bottleneck.

examples:
  streamshards bench data/
  streamshards bench 's3://bucket/{000..099}.tar' --size 336 --tokenizer openai-community/gpt2
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import torch

from ..core.errors import StreamShardsError
from ..transforms.image.native import IS_BUILT, path_in_use
from . import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_shards(parser)
    add = parser.add_argument
    add("--size", type=common.positive, default=224, help="(default: 224)")
    add("--batch-size", type=common.positive, default=128, help="(default: 128)")
    add("--fast", action="store_true", help="decode large JPEGs less exactly")
    add("--shuffle", type=common.positive, metavar="BUFFER")
    add("--tokenizer", metavar="NAME", help="also tokenize the alt-text")
    add("--device", help="also copy the batches there")
    add("--workers", type=common.positive, help="(default: all cores)")
    add("--processes", type=int, default=0)
    add("--seconds", type=float, default=15.0, help="stop after this long (default: 15)")
    common.add_output(parser)


def run(options: argparse.Namespace) -> int:
    pipeline = common.open_shards(options)
    pipeline = pipeline.shuffle(options.shuffle) if options.shuffle else pipeline
    pipeline = pipeline.decode_image(options.size, fast=options.fast)
    if options.tokenizer:
        pipeline = pipeline.alt_text(missing="empty").tokenize(options.tokenizer, length=128)
    pipeline = pipeline.keep("image", "input_ids", "attention_mask").batch(options.batch_size)
    pipeline = pipeline.to(options.device) if options.device else pipeline
    with pipeline.loader(
        rank=0, world_size=1, workers=options.workers, processes=options.processes, on_error="skip"
    ) as loader:
        deadline = time.monotonic() + options.seconds
        for _ in common.progress(loader, options, "batches"):
            if time.monotonic() > deadline:
                break
        stats = loader.stats()
    if not stats["delivered"]:
        raise StreamShardsError("the shards hold no sample to time")
    stats["samples_per_second"] = stats["delivered"] / stats["seconds"]
    stats["jpeg_path"] = path_in_use()
    stats["bottleneck"], stats["advice"] = diagnose(stats, options.fast)
    common.report(options, stats, _lines(stats))
    return common.OK


def diagnose(stats: dict[str, Any], fast: bool) -> tuple[str, str]:
    """The stage whose threads are the busiest. The pool's stages share theirs, so they add up."""
    pooled = [stage for stage in stats["stages"] if stage["parallel"]]
    pool = sum(stage["seconds"] for stage in pooled) / stats["workers"]
    serial = max((s for s in stats["stages"] if not s["parallel"]), key=lambda s: s["seconds"])
    if serial["seconds"] > pool:
        name, busy = serial["name"], serial["seconds"]
        advice = "try smaller images, or more ranks on this machine"
        if name == "read":
            advice = "try faster storage, cache_dir=, or shuffle(), which fetches 16 shards at once"
    else:
        name, busy = max(pooled, key=lambda stage: stage["seconds"])["name"], pool
        advice = "try more cores, or cache() after it"
        if name == "decode_image":
            advice = f"try {', '.join(_ways_to_decode_faster(fast))} or cache()"
    where = "its thread is" if serial["seconds"] > pool else f"the {stats['workers']} workers are"
    share = min(1.0, busy / stats["seconds"])
    return name, f"The bottleneck is {name} ({where} busy {share:.0%} of the time): {advice}."


def _ways_to_decode_faster(fast: bool) -> Iterator[str]:
    if not IS_BUILT:
        yield "installing again with a C compiler and libjpeg-turbo's headers"
    if not fast:
        yield "fast=True (--fast here)"
    yield "more cores"
    if torch.cuda.is_available():
        yield 'device="cuda"'


def _lines(stats: dict[str, Any]) -> Iterator[str]:
    yield (
        f"{stats['samples_per_second']:.0f} samples/s ({stats['delivered']} samples, "
        f"{stats['skipped']} skipped, {stats['seconds']:.1f} s)"
    )
    yield f"{'stage':14}{'items':>9}{'ms each':>10}{'starved s':>11}{'blocked s':>11}"
    for stage in stats["stages"]:
        each = 1000 * stage["seconds"] / max(1, stage["items"])
        yield (
            f"{stage['name']:14}{stage['items']:9}{each:10.3f}"
            f"{stage['starved']:11.2f}{stage['blocked']:11.2f}"
        )
    yield f"JPEGs go through {stats['jpeg_path']}."
    yield stats["advice"]
