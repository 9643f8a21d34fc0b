"""One part of the GPU benchmark, which `gpu` runs in a process of its own."""

import functools
import json
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import streamshards as ss
from streamshards.core.errors import describe
from streamshards.transforms.image.native import path_in_use

from .gpu_inputs import KINDS, write_inputs
from .measuring import CORES, drain, race, ratio, reference_job
from .views import views_job


class Sizes(NamedTuple):
    device: str
    different_shards: int
    per_shard: int
    shards_a_core: int  # of `small`; `web` has half as many
    rounds: int
    copies: int
    matrix: int


FULL = Sizes("cuda", 16, 256, 4, rounds=3, copies=100, matrix=4096)
REHEARSAL = Sizes("cpu", 1, 128, 1, rounds=1, copies=3, matrix=64)


class Parts:
    def __init__(self, folder: Path, sizes: Sizes) -> None:
        self.folder, self.sizes = folder, sizes
        self.race = functools.partial(race, rounds=sizes.rounds)

    def shards(self, kind: str) -> list[str]:
        """As many for each core, so that an epoch takes as long on any number of them."""
        each = self.sizes.shards_a_core // (1 if kind == "small" else 2) or 1
        return sorted(map(str, (self.folder / kind).iterdir()))[: each * CORES]

    def inputs(self) -> dict[str, Any]:
        device, different, per_shard, shards_a_core, *_ = self.sizes
        shown = write_inputs(self.folder, different, shards_a_core * CORES, per_shard)
        return {
            "device": torch.cuda.get_device_name() if device == "cuda" else "none: a rehearsal",
            "cores": CORES,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "transformers": transformers.__version__,
            "images": path_in_use(),
            "pictures": shown,
        }

    def copies(self) -> dict[str, Any]:
        """Batches of 64 MB, and a step of matrix products that waits for its result."""
        device = self.sizes.device
        batches = ss.samples([{"x": torch.ones(64 << 20, dtype=torch.uint8)}] * self.sizes.copies)
        weights = torch.randn(self.sizes.matrix, self.sizes.matrix, device=device)

        def train(prefetch: int, streams: int) -> int:
            with batches.to(device, streams=streams).loader(prefetch=prefetch) as loader:
                return len([float((weights @ weights @ weights).sum() + b["x"][0]) for b in loader])

        train(2, 2)  # the first use of the libraries and of pinned memory is slow
        layouts = {"no overlap": (0, 1), "overlap": (2, 1), "two streams": (2, 2)}
        rates = self.race({name: functools.partial(train, *each) for name, each in layouts.items()})
        return {"steps/s": rates, "overlap over none": ratio(rates, "overlap", "no overlap")}

    def decoding(self, kind: str) -> dict[str, Any]:
        device, shards = self.sizes.device, self.shards(kind)

        def epoch(pipeline: ss.Pipeline) -> int:
            samples = sum(len(batch["image"]) for batch in pipeline.to(device))
            torch.get_device_module(device).synchronize()
            return samples

        first = ss.shards(shards[0])
        both = zip(first.decode_image(224), first.decode_image(224, device=device), strict=True)
        error = max((a["image"].float() - b["image"].cpu()).square().mean() for a, b in both)
        source = ss.shards(shards[: self.sizes.different_shards])
        jobs = {"cpu": reference_job(source), "gpu": reference_job(source, device=device)}
        rates = self.race({name: functools.partial(epoch, job) for name, job in jobs.items()})
        return {
            "samples/s": rates,
            "gpu over cpu": ratio(rates, "gpu", "cpu"),
            "lowest PSNR against the CPU": round(float(10 * (255**2 / error).log10()), 1),
        }

    def views(self) -> dict[str, float]:
        """Pictures a second of DINO's recipe, as far as the host and as far as the device."""
        on_host = views_job(ss.shards(self.shards("small")))
        on_device = on_host.to(self.sizes.device).normalize("imagenet")

        def epoch(pipeline: ss.Pipeline) -> int:
            pictures = drain(pipeline)
            torch.get_device_module(self.sizes.device).synchronize()
            return pictures

        epoch(on_device.take(1))
        jobs = {"on the host": on_host, "normalized on the device": on_device}
        return self.race({name: functools.partial(epoch, job) for name, job in jobs.items()})

    def scaling(self) -> dict[str, float]:
        """Samples a second on the cores that this process was given."""
        small, web = (reference_job(ss.shards(self.shards(kind))) for kind in KINDS)
        drain(small.take(1))
        return self.race(
            {
                "small": functools.partial(drain, small),
                "small, processes": functools.partial(drain, small, processes=CORES),
                "web": functools.partial(drain, web),
            }
        )

    def peers(self, kind: str) -> dict[str, Any]:
        from . import peers

        def epoch(loader: Callable[[list[str]], peers.Batches], shards: list[str]) -> int:
            delivered = sum(len(batch[0]) for batch in loader(shards))
            assert delivered == len(shards) * self.sizes.per_shard, f"{delivered} samples came"
            return delivered

        torch.set_num_threads(1)
        shards, runners, absent = self.shards(kind), {}, {}
        for name, loader in {**peers.STOCK, "webdataset_tuned": peers.webdataset_tuned}.items():
            try:
                epoch(loader, shards[:CORES])
                runners[name] = functools.partial(epoch, loader, shards)
            except Exception as error:
                absent[name] = describe(error)[:200]
        stock = runners.keys() & peers.STOCK.keys()
        for name, fast in (("streamshards", False), ("streamshards_fast", True)):
            runners[name] = functools.partial(drain, reference_job(ss.shards(shards), fast=fast))
        figures: dict[str, Any] = {"samples/s": (rates := self.race(runners)), "left out": absent}
        if best := max(stock, key=rates.__getitem__, default=None):
            figures["over the best stock peer"] = ratio(rates, "streamshards", best)
        return figures


if __name__ == "__main__":
    folder, mode, name, *arguments = sys.argv[1:]
    os.environ["BENCHMARK_TOKENIZER"] = f"{folder}/tokenizer"
    parts = Parts(Path(folder), REHEARSAL if mode == "rehearsal" else FULL)
    Path(folder, "figures.json").write_text(json.dumps(getattr(parts, name)(*arguments)))
