"""Joins, subsets, Parquet and `align`, each beside the plain way."""

import functools
import hashlib
import json
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import streamshards as ss

from .measuring import CORES, FOLDER, corpus, drain, gpt2_tokenizer, race, ratio, reference_job

IDS, TABLE_ROWS, ALIGNED_SAMPLES = 20_000_000, 10_000_000, 1_000_000
WORK = FOLDER / "curating"


def keys_of(url: str) -> list[str]:
    return [sample["__key__"] for sample in ss.shards(url)]


def joined() -> dict[str, float]:
    shards, side = corpus("small"), WORK / "side"
    side.mkdir()
    for url in shards:
        keys = keys_of(url)
        captions = [f"A photograph of {key}, seen from above on a wooden table." for key in keys]
        table = pa.table({"key": keys, "caption": captions, "score": np.zeros(len(keys))})
        pq.write_table(table, side / f"{Path(url).stem}.parquet")
    texts = ss.shards(shards).join(side).decode_image(224).alt_text()
    blend = texts.choose({"text": 0.85, "caption": 0.15}, out="text")
    job = blend.tokenize(gpt2_tokenizer(), length=128).keep("image", "input_ids").batch(128)
    jobs = {"plain": reference_job(ss.shards(shards)), "joined": job}
    rates = race({name: functools.partial(drain, each) for name, each in jobs.items()}, 5)
    return {"speed over the plain job": ratio(rates, "joined", "plain")}


def subset() -> dict[str, float]:
    shards, path = corpus("small"), WORK / "uids.npy"
    keys = [key for url in shards for key in keys_of(url)]
    uids = np.random.default_rng(0).integers(0, 1 << 64, (IDS, 2), np.uint64)
    kept = [divmod(int(key.replace("-", ""), 16), 1 << 64) for key in keys[::10]]
    uids[: len(kept)] = np.array(kept, np.uint64)
    np.save(path, uids[np.argsort(uids[:, 0])].view("u8,u8").ravel())
    del uids
    plain, filtered = (
        reference_job(x) for x in (ss.shards(shards), ss.shards(shards).subset(path))
    )

    def read_all(pipeline: ss.Pipeline) -> int:
        drain(pipeline)
        return len(keys)

    rates = race({"plain": lambda: read_all(plain), "subset": lambda: read_all(filtered)})
    starts = [_start(pipeline) for pipeline in (ss.shards(shards), ss.shards(shards).subset(path))]
    return {
        "samples read a second, over the plain job": ratio(rates, "subset", "plain"),
        "seconds added to the start": round(starts[1][0] - starts[0][0], 2),
        "private MB added": round((starts[1][1] - starts[0][1]) / 1e6),
    }


def _start(pipeline: ss.Pipeline) -> tuple[float, int]:
    def private() -> int:
        memory = psutil.Process().memory_info()
        return int(memory.rss - memory.shared)

    before, start = private(), time.perf_counter()
    with pipeline.loader(workers=0) as loader:
        samples = iter(loader)
        next(samples)
        seconds = time.perf_counter() - start
        return seconds, max(private() for _ in samples) - before


def parquet() -> dict[str, Any]:
    import datasets
    import torch
    from torchvision import transforms

    features = datasets.Features({"image": datasets.Image(), "text": datasets.Value("string")})
    files = []
    for number, url in enumerate(corpus("small")):
        samples = list(ss.shards(url).alt_text())
        columns = {"image": [x["jpeg"] for x in samples], "text": [x["text"] for x in samples]}
        files.append(str(WORK / f"{number}.parquet"))
        datasets.Dataset.from_dict(columns, features).to_parquet(files[-1], batch_size=100)
    resize = transforms.Resize(224, transforms.InterpolationMode.BICUBIC)
    crop = transforms.Compose([resize, transforms.CenterCrop(224), transforms.PILToTensor()])
    rows = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
    rows = rows.map(lambda row: {"image": crop(row["image"].convert("RGB"))}, features=None)

    def theirs(workers: int) -> int:
        loader = torch.utils.data.DataLoader(rows, 128, num_workers=workers)
        return sum(len(batch["image"]) for batch in loader)

    runners = {f"datasets, {n}": functools.partial(theirs, n) for n in (0, CORES, 2 * CORES)}
    ours = functools.partial(drain, ss.parquet(files).decode_image(224).batch(128))
    rates = race({**runners, "streamshards": ours})
    return {
        "over datasets": ratio(rates, "streamshards", max(runners, key=rates.__getitem__)),
        **rates,
    }


def align() -> dict[str, Any]:
    def url(number: int) -> str:
        return f"https://example.com/{hashlib.sha256(b'%d' % number).hexdigest()}.jpg"

    step, data = TABLE_ROWS // ALIGNED_SAMPLES, WORK / "urls"
    data.mkdir()
    for first in range(0, ALIGNED_SAMPLES, 10_000):
        with (data / f"{first}.tar").open("wb") as file:
            for number in range(first, first + 10_000):
                record = json.dumps({"url": url(number * step)}).encode()
                header = tarfile.TarInfo(f"{number}.json")
                header.size = len(record)
                file.write(header.tobuf(tarfile.USTAR_FORMAT) + record.ljust(512, b"\0"))
            file.write(bytes(1024))
    schema = pa.schema([("url", pa.string()), ("caption", pa.string())])
    with pq.ParquetWriter(table := WORK / "table.parquet", schema) as writer:
        for first in range(0, TABLE_ROWS, 500_000):
            urls = list(map(url, range(first, first + 500_000)))
            writer.write_table(pa.table([urls, [each * 3 for each in urls]], schema=schema))
    command = ["-m", "streamshards", "align", data, table, "--on", "url", "--out", WORK / "aligned"]
    start, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, *command, "--json"], stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
        report = json.loads(process.stdout.read())
    seconds = round(time.perf_counter() - start)
    return {"peak resident MB": round(peak / 1e6), "matched": report["matched"], "seconds": seconds}


def measure() -> dict[str, Any]:
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir(parents=True)
    try:
        return {each.__name__: each() for each in (joined, subset, parquet, align)}
    finally:
        shutil.rmtree(WORK)
