"""The lowest PSNR against Pillow and torchvision, over every image of both corpora."""

from typing import Any

import torch

import streamshards as ss

from . import peers
from .measuring import corpus

WAYS: dict[str, dict[str, Any]] = {
    "default": {},
    "fast": {"fast": True},
    "device=cpu": {"device": "cpu"},
}


def lowest_psnr(kind: str, ways: dict[str, dict[str, Any]]) -> dict[str, float]:
    source = ss.shards(corpus(kind))
    references = source.map(lambda sample: peers.pillow_image(sample["jpeg"]))
    worst = dict.fromkeys(ways, 0.0)
    for reference, *samples in zip(
        references, *(source.decode_image(224, **way) for way in ways.values())
    ):
        for name, sample in zip(ways, samples):
            error = (sample["image"].cpu().float() - reference).square().mean()
            worst[name] = max(worst[name], float(error))
    return {
        name: round(float(10 * torch.tensor(255**2 / error).log10()), 1)
        for name, error in worst.items()
    }


def measure() -> dict[str, Any]:
    torch.set_num_threads(1)
    return {kind: lowest_psnr(kind, WAYS) for kind in ("small", "web")}
