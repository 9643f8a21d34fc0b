"""Whole training recipes beside the peers: DINO's views, RandAugment after a crop, and lanes."""

import functools
import io
import random
from typing import Any

import torch
from PIL import Image, ImageFilter, ImageOps
from torchvision import transforms
from torchvision.transforms import v2

import streamshards as ss

from . import peers
from .measuring import CORES, corpus, drain, race, ratio, reference_job
from .views import BATCH, VIEWS, views_job

_BICUBIC = transforms.InterpolationMode.BICUBIC


def webdataset_views(shards: list[str]) -> peers.Batches:
    import webdataset as wds

    def blur(image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))

    def chain(view: ss.View) -> Any:
        chances = {
            transforms.ColorJitter(
                view.brightness, view.contrast, view.saturation, view.hue
            ): view.jitter,
            transforms.Grayscale(3): view.grayscale,
            blur: view.blur,
            ImageOps.solarize: view.solarize,
        }
        crop = transforms.RandomResizedCrop(view.size, view.scale, interpolation=_BICUBIC)
        steps = [transforms.RandomApply([step], chance) for step, chance in chances.items()]
        flip = transforms.RandomHorizontalFlip(view.flip)
        return transforms.Compose([crop, flip, *steps, transforms.PILToTensor()])

    fields = [list(map(chain, views)) for views in VIEWS.values()]

    def decode(sample: Any) -> Any:
        image = Image.open(io.BytesIO(sample["jpeg"])).convert("RGB")
        return tuple(torch.stack([each(image) for each in chains]) for chains in fields)

    dataset = wds.WebDataset(shards, shardshuffle=False).map(decode).batched(BATCH)
    return iter(wds.WebLoader(dataset, batch_size=None, num_workers=min(CORES, len(shards))))


def dali_views(shards: list[str]) -> peers.Batches:
    from nvidia.dali import fn, pipeline_def, types

    def chance(probability: float) -> Any:
        return fn.random.coin_flip(probability=probability, dtype=types.BOOL)

    def made(image: Any, view: ss.View) -> Any:
        options = {"size": view.size, "random_area": view.scale, "interp_type": types.INTERP_CUBIC}
        image = fn.flip(fn.random_resized_crop(image, **options), horizontal=fn.random.coin_flip())
        if chance(view.jitter):
            ranges = {
                name: getattr(view, name) for name in ("brightness", "contrast", "saturation")
            }
            ranges["hue"] = [360 * turns for turns in view.hue]
            amounts = {name: fn.random.uniform(range=ends) for name, ends in ranges.items()}
            image = fn.color_twist(image, **amounts)
        if chance(view.grayscale):
            image = fn.saturation(image, saturation=0.0)
        if chance(view.blur):
            image = fn.gaussian_blur(image, sigma=fn.random.uniform(range=view.sigma))
        if chance(view.solarize):
            levels = list(range(256))
            inverted = [min(level, 255 - level) for level in levels]
            image = fn.lookup_table(image, keys=levels, values=inverted, dtype=types.UINT8)
        return image

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None, enable_conditionals=True)
    def graph() -> Any:
        data = fn.readers.webdataset(paths=shards, ext=["jpeg"], name="reader")
        image = fn.decoders.image(data, device="cpu")
        large, small = ([made(image, view) for view in VIEWS[name]] for name in VIEWS)
        return fn.stack(*large), fn.stack(*small)

    pipeline = graph()
    pipeline.build()
    for _ in range(pipeline.epoch_size("reader") // BATCH):
        yield [torch.from_numpy(output.as_array()) for output in pipeline.run()]


def views(kind: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    shards, others = corpus(kind)[:2], {"webdataset": webdataset_views, "dali": dali_views}
    runs = {name: functools.partial(peers.sizes, each, shards) for name, each in others.items()}
    runs["streamshards"] = functools.partial(drain, views_job(ss.shards(shards)))
    next(dali_views(shards))  # its first start takes a second longer
    rates = race(runs, rounds=2)
    best = max(others, key=rates.__getitem__)
    return {"pictures/s": rates, "over the better peer": ratio(rates, "streamshards", best)}


def rand_augment() -> dict[str, Any]:
    torch.set_num_threads(1)
    shards, augment = corpus("small"), v2.RandAugment()
    crop = v2.RandomResizedCrop(peers.SIZE, interpolation=_BICUBIC)
    whole = v2.Compose([crop, v2.RandomHorizontalFlip(), augment, v2.PILToTensor()])

    def decode(data: bytes) -> Any:
        return whole(Image.open(io.BytesIO(data)).convert("RGB"))

    ours = reference_job(ss.shards(shards), crop="random", flip=True, transform=augment)
    theirs = functools.partial(peers.webdataset, decode=decode)
    runs = {
        "webdataset": functools.partial(peers.sizes, theirs, shards),
        "threads": functools.partial(drain, ours),
        "processes": functools.partial(drain, ours, processes=CORES),
    }
    rates = race(runs)
    return {
        "samples/s": rates,
        "over webdataset": ratio(rates, "threads", "webdataset"),
        "processes over webdataset": ratio(rates, "processes", "webdataset"),
    }


def lanes() -> dict[str, Any]:
    """Over twice as many samples as the lanes' buffers hold."""
    job = reference_job(ss.shards(corpus("small") * 4).shuffle(1000))
    ways = {"no lanes": {}, "8 lanes": {"lanes": 8}}
    runs = {name: functools.partial(drain, job, **way) for name, way in ways.items()}
    rates = race(runs, rounds=11)  # since the difference is less than one round's noise
    return {"samples/s": rates, "over no lanes": ratio(rates, "8 lanes", "no lanes")}


PARTS = {f"views, {kind}": functools.partial(views, kind) for kind in ("small", "web")}
PARTS |= {"RandAugment": rand_augment, "lanes": lanes}
