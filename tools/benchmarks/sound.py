"""`decode_audio` beside webdataset with soundfile, on 16 kHz mono clips of 2 to 16 seconds."""

import functools
import io
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import streamshards as ss

from .measuring import CORES, FOLDER, drain, race, ratio

RATE, BATCH, CLIPS = 16_000, 16, 1024


def voice(rng: np.random.Generator) -> Any:
    """Harmonics that swell and fade, and a little noise. FLAC halves it, as it does speech."""
    time = np.arange(int(RATE * rng.uniform(2, 16))) / RATE
    phase = 2 * np.pi * (rng.uniform(90, 250) * time + 8 * np.sin(3 * time))
    tone = sum(np.sin(n * phase) / n for n in range(1, 9)) * np.sin(7 * time) ** 2
    return 0.1 * tone + rng.normal(0, 0.001, len(time))


def shards(kind: str) -> list[str]:
    import soundfile

    if not (folder := FOLDER / kind).exists():
        rng, files = np.random.default_rng(0), []
        for _ in range(64):
            soundfile.write(file := io.BytesIO(), voice(rng), RATE, "PCM_16", format=kind)
            files.append(file.getvalue())
        clips = ({"__key__": str(n), kind: files[n % 64], "txt": "a"} for n in range(CLIPS))
        ss.write(clips, folder, shard_samples=CLIPS // 8)
    return [str(url) for url in ss.list_shards(folder)]


def webdataset(kind: str) -> int:
    import soundfile
    import webdataset as wds

    def decode(sample: Any) -> torch.Tensor:
        return torch.from_numpy(soundfile.read(io.BytesIO(sample[kind]), dtype="float32")[0])

    padded = functools.partial(pad_sequence, batch_first=True)
    dataset = wds.WebDataset(shards(kind), shardshuffle=False).map(decode).batched(BATCH, padded)
    return sum(map(len, wds.WebLoader(dataset, batch_size=None, num_workers=CORES)))


def measure() -> dict[str, Any]:
    figures = {}
    for kind in ("flac", "wav"):
        batches = ss.shards(shards(kind)).decode_audio(RATE).batch(BATCH, pad=["audio"])
        runners = {
            "streamshards": functools.partial(drain, batches),
            "webdataset": functools.partial(webdataset, kind),
        }
        rates = race(runners)
        figures[kind] = rates | {"over webdataset": ratio(rates, "streamshards", "webdataset")}
    return figures
