"""Copy overlap, and GPU against CPU decoding. Needs a CUDA device."""

import functools
from typing import Any

import torch

import streamshards as ss

from .measuring import corpus, race, ratio, reference_job
from .pixels import lowest_psnr


def overlap() -> dict[str, Any]:
    """Batches of 64 MB, and a step of matrix products that waits for its result."""
    batches = ss.samples([{"x": torch.ones(64 << 20, dtype=torch.uint8)}] * 100)
    weights = torch.randn(4096, 4096, device="cuda")

    def train(prefetch: int, streams: int) -> int:
        with batches.to("cuda", streams=streams).loader(prefetch=prefetch) as loader:
            return len([float((weights @ weights @ weights).sum() + b["x"][0]) for b in loader])

    layouts = {"no overlap": (0, 1), "overlap": (2, 1), "two streams": (2, 2)}
    rates = race({name: functools.partial(train, *layout) for name, layout in layouts.items()})
    return {"steps/s": rates, "overlap over none": ratio(rates, "overlap", "no overlap")}


def decoding(kind: str) -> dict[str, Any]:
    def epoch(pipeline: ss.Pipeline) -> int:
        samples = sum(len(batch["image"]) for batch in pipeline)
        torch.cuda.synchronize()
        return samples

    source = ss.shards(corpus(kind))
    jobs = {"cpu": reference_job(source), "gpu": reference_job(source, device="cuda")}
    rates = race({name: functools.partial(epoch, job.to("cuda")) for name, job in jobs.items()})
    psnr = lowest_psnr(kind, {"gpu": {"device": "cuda"}})
    return {"samples/s": rates, "gpu over cpu": ratio(rates, "gpu", "cpu"), "lowest PSNR": psnr}


def measure() -> dict[str, Any]:
    figures = {kind: decoding(kind) for kind in ("small", "web")}
    return {"device": torch.cuda.get_device_name(), "copies": overlap(), **figures}
