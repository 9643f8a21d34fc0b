"""datago and TurboLoader beside the reference job, with the quality of their pixels.

Neither tokenizes, and datago makes no batches, so they do less than the job that they race.
TurboLoader has no centre crop, and squeezes the whole picture. Each loader's lowest PSNR, over one
shard, is against Pillow with that loader's own framing and the filter that suits it best.
"""

import functools
import io
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import functional

import streamshards as ss

from .measuring import (
    CORES,
    FOLDER,
    SAMPLES_A_SHARD,
    corpus,
    count,
    drain,
    race,
    ratio,
    reference_job,
)
from .peers import BATCH, SIZE

FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)
# A sample's number in its shard or its key, and a function that gives its H x W x 3 pixels.
Pictures = Iterator[tuple[int | str, Callable[[], Any]]]


def turboloader(shards: list[str], antialias: bool) -> Pictures:
    from turboloader import DataLoader

    options = {"image_size": SIZE, "output_format": "pytorch", "antialias": antialias}
    for shard in shards:
        with DataLoader(shard, batch_size=BATCH, num_workers=CORES, **options) as loader:
            for images, details in loader:
                for number, image in zip(details["indices"], images):
                    yield int(number), lambda image=image: 255 * image.transpose(1, 2, 0)


@functools.cache
def unpacked(*shards: str) -> tempfile.TemporaryDirectory[str]:
    """datago reads tars only from Google's storage, so it is given their images as files."""
    folder = tempfile.TemporaryDirectory(dir=FOLDER)
    for sample in ss.shards(shards):
        Path(folder.name, f"{sample['__key__']}.jpeg").write_bytes(sample["jpeg"])
    return folder


def datago(shards: list[str]) -> Pictures:
    from datago import DatagoClient

    square = {"default_image_size": SIZE, "min_aspect_ratio": 1, "max_aspect_ratio": 1}
    settings = {
        "source_type": "file",
        "source_config": {"root_path": unpacked(*shards).name},
        "image_config": {"crop_and_resize": True, "downsampling_ratio": 32, **square},
        "limit": len(shards) * SAMPLES_A_SHARD,
        "samples_buffer_size": BATCH,
    }
    client = DatagoClient(json.dumps(settings))
    for sample in iter(client.get_sample, None):
        yield Path(sample.id).stem, lambda image=sample.image: image.to_numpy_array()
    client.stop()


def ours(shards: list[str], fast: bool) -> Pictures:
    for sample in ss.shards(shards).decode_image(SIZE, fast=fast):
        yield sample["__key__"], sample["image"].permute(1, 2, 0).numpy


def framings(name: str, picture: Image.Image) -> Iterator[Image.Image]:
    for kind in FILTERS:
        if name.startswith("turboloader"):
            yield picture.resize((SIZE, SIZE), kind)
            continue
        yield functional.center_crop(functional.resize(picture, SIZE, kind), SIZE)
        if name == "datago":  # it rounds the longer side, and then crops by a fractional box
            size = [round(side * SIZE / min(picture.size)) for side in picture.size]
            left, top = ((side - SIZE) / 2 for side in size)
            box = left, top, left + SIZE, top + SIZE
            yield picture.resize(size, kind).resize((SIZE, SIZE), kind, box)


def psnr(name: str, pictures: Pictures, shard: str) -> dict[str, float]:
    payloads: dict[int | str, bytes] = {}
    for number, sample in enumerate(ss.shards(shard)):
        payloads[number] = payloads[sample["__key__"]] = sample["jpeg"]
    errors = []
    for which, pixels in pictures:
        references = framings(name, Image.open(io.BytesIO(payloads[which])).convert("RGB"))
        given = np.asarray(pixels(), np.float32)
        errors.append(min(np.square(given - np.asarray(each)).mean() for each in references))
    decibels = 10 * np.log10(255**2 / np.array(errors, float))
    return {"lowest": round(decibels.min(), 1), "median": round(np.median(decibels), 1)}


RIVALS: dict[str, Callable[[list[str]], Pictures]] = {
    "datago": datago,
    "turboloader": functools.partial(turboloader, antialias=False),
    "turboloader, antialias": functools.partial(turboloader, antialias=True),
}
OURS = {"streamshards": False, "streamshards_fast": True}


def on_corpus(shards: list[str]) -> dict[str, Any]:
    def run(loader: Callable[[list[str]], Pictures]) -> int:
        delivered = count(loader(shards))
        assert delivered == len(shards) * SAMPLES_A_SHARD
        return delivered

    runs = {name: functools.partial(run, loader) for name, loader in RIVALS.items()}
    loaders = dict(RIVALS)
    for name, fast in OURS.items():
        runs[name] = functools.partial(drain, reference_job(ss.shards(shards), fast=fast))
        loaders[name] = functools.partial(ours, fast=fast)
    quality = {name: psnr(name, loader(shards[:1]), shards[0]) for name, loader in loaders.items()}
    unpacked(*shards)
    rates = race(runs)
    return {
        name: {
            "samples/s": rates[name],
            "over streamshards": ratio(rates, name, "streamshards"),
            "PSNR": quality[name],
        }
        for name in runs
    }


def measure() -> dict[str, Any]:
    torch.set_num_threads(1)
    return {kind: on_corpus(corpus(kind)) for kind in ("small", "web")}
