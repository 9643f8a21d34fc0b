"""`fast=True` on the `web` corpus, beside SPDL, which is the best stock peer there."""

from typing import Any

import torch

from .measuring import corpus, race, ratio
from .throughput import runners


def measure() -> dict[str, Any]:
    torch.set_num_threads(1)
    race(runners(corpus("small")[:1], "spdl", "fast"), rounds=1)
    rates = race(runners(corpus("web"), "spdl", "fast"))
    return {"samples/s": rates, "over SPDL": ratio(rates, "fast", "spdl")}
