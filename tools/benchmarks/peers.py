"""Other loaders on the reference job, each given every core.

The job: shards to batches of 128 holding uint8 images (bicubic shorter side to 224, centre crop),
GPT-2 ids of the alt-text left-padded to 128, and keys.
"""

import functools
import io
import json
import random
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from .measuring import CORES, SAMPLES_A_SHARD, gpt2_tokenizer

SIZE, BATCH, LENGTH = 224, 128, 128
TOKENIZER = gpt2_tokenizer()
TRANSFORM = transforms.Compose(
    [
        transforms.Resize(SIZE, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(SIZE),
        transforms.PILToTensor(),
    ]
)
AUGMENT = transforms.Compose(
    [
        transforms.RandomResizedCrop(SIZE, interpolation=transforms.InterpolationMode.BICUBIC),
        transforms.RandomHorizontalFlip(),
        transforms.PILToTensor(),
    ]
)
Batches = Iterator[Any]  # each item's first element is the image batch


def sizes(loader: Callable[[list[str]], Batches], shards: list[str]) -> Iterator[int]:
    """Those of its batches, which must hold each sample of the corpus."""
    left = len(shards) * SAMPLES_A_SHARD
    for batch in loader(shards):
        left -= len(batch[0])
        yield len(batch[0])
    assert not left


def tokens(records: list[bytes]) -> torch.Tensor:
    texts = ["; ".join(dict.fromkeys(t for _, t in json.loads(r)["texts"])) for r in records]
    encoded = TOKENIZER(
        texts, add_special_tokens=False, padding="max_length", truncation=True, max_length=LENGTH
    )
    return torch.tensor(encoded["input_ids"])


def pillow_image(payload: bytes) -> torch.Tensor:
    return TRANSFORM(Image.open(io.BytesIO(payload)).convert("RGB"))


def augmented_image(payload: bytes) -> torch.Tensor:
    return AUGMENT(Image.open(io.BytesIO(payload)).convert("RGB"))


def random_crop_graph(payload: bytes) -> str:
    """For FFmpeg, with torchvision's draw of the crop."""
    stand_in = torch.empty(()).expand(1, *Image.open(io.BytesIO(payload)).size[::-1])
    draw = transforms.RandomResizedCrop.get_params
    top, left, height, width = draw(stand_in, (0.08, 1), (3 / 4, 4 / 3))
    flip = "hflip," if random.random() < 0.5 else ""
    return (
        f"crop={width}:{height}:{left}:{top},scale={SIZE}:{SIZE}:flags=bicubic,{flip}format=rgb24"
    )


def members(shard: str) -> Iterator[tuple[str, bytes]]:
    with tarfile.open(shard) as tar:
        for member in tar:
            yield member.name, tar.extractfile(member).read()


def pairs(files: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any, bytes]]:
    for (name, image), (_, record) in zip(files, files):
        yield name, image, bytes(record)


def tarfile_loop(shards: list[str]) -> Batches:
    """What people write by hand: tarfile and Pillow inside DataLoader workers."""

    class Loop(torch.utils.data.IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            for shard in shards[torch.utils.data.get_worker_info().id :: CORES]:
                for name, image, record in pairs(members(shard)):
                    yield pillow_image(image), tokens([record])[0], name

    return iter(torch.utils.data.DataLoader(Loop(), batch_size=BATCH, num_workers=CORES))


def turbo_image(payload: bytes) -> torch.Tensor:
    import simplejpeg

    pixels = torch.from_numpy(simplejpeg.decode_jpeg(payload)).permute(2, 0, 1)
    resized = v2.functional.resize(pixels, [SIZE], transforms.InterpolationMode.BICUBIC)
    return v2.functional.center_crop(resized, [SIZE, SIZE])


def webdataset(
    shards: list[str], decode: Callable[[bytes], torch.Tensor] = pillow_image
) -> Batches:
    import webdataset as wds

    dataset = (
        wds.WebDataset(shards, shardshuffle=False)
        .map_dict(jpeg=decode)
        .to_tuple("jpeg", "json", "__key__")
        .batched(BATCH)
        .map_tuple(None, tokens, None)
    )
    return iter(wds.WebLoader(dataset, batch_size=None, num_workers=CORES))


def webdataset_tuned(shards: list[str]) -> Batches:
    """What an expert makes of webdataset: libjpeg-turbo and torch's uint8 resize."""
    return webdataset(shards, turbo_image)


def spdl(shards: list[str], augments: bool = False) -> Batches:
    import spdl.io as sio
    from spdl.pipeline import PipelineBuilder

    graph = (
        f"scale={SIZE}:{SIZE}:force_original_aspect_ratio=increase:flags=bicubic,"
        f"format=rgb24,crop={SIZE}:{SIZE}"
    )

    def source() -> Iterator[Any]:
        for shard in shards:
            yield from pairs(iter(sio.iter_tarfile(Path(shard).read_bytes())))

    def decode(sample: Any) -> Any:
        name, image, record = sample
        filters = random_crop_graph(bytes(image)) if augments else graph
        return sio.to_torch(sio.load_image(bytes(image), filter_desc=filters)), record, name

    def collate(batch: list[Any]) -> Any:
        images, records, names = zip(*batch)
        return torch.stack(images), tokens(list(records)), names

    pipeline = (
        PipelineBuilder()
        .add_source(source())
        .pipe(decode, concurrency=CORES + 1)
        .aggregate(BATCH)
        .pipe(collate)
        .add_sink(2)
        .build(num_threads=CORES + 2)
    )
    with pipeline.auto_stop():
        yield from pipeline


def dali(shards: list[str], augments: bool = False) -> Batches:
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None)
    def graph() -> Any:
        image, record = fn.readers.webdataset(paths=shards, ext=["jpeg", "json"], name="reader")
        if augments:
            image = fn.decoders.image_random_crop(image, device="cpu")
            image = fn.resize(image, size=(SIZE, SIZE), interp_type=types.INTERP_CUBIC)
            return fn.flip(image, horizontal=fn.random.coin_flip()), record
        image = fn.decoders.image(image, device="cpu")
        image = fn.resize(image, resize_shorter=SIZE, interp_type=types.INTERP_CUBIC)
        return fn.crop(image, crop=(SIZE, SIZE)), record

    pipeline = graph()
    pipeline.build()
    for _ in range(pipeline.epoch_size("reader") // BATCH):
        images, records = pipeline.run()
        yield (
            torch.from_numpy(images.as_array()),
            tokens([records.at(i).tobytes() for i in range(BATCH)]),
        )


STOCK = {loader.__name__: loader for loader in (tarfile_loop, webdataset, spdl, dali)}
AUGMENTING = {
    "webdataset": functools.partial(webdataset, decode=augmented_image),
    "spdl": functools.partial(spdl, augments=True),
    "dali": functools.partial(dali, augments=True),
}
