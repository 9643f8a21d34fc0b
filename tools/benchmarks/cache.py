"""A warm LMDB cache against a cold pass, on `web` images as files, at a longer side of 512."""

import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

import streamshards as ss

from .measuring import FOLDER, corpus, drain, race, ratio


def measure() -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        with Path(scratch, "rows.jsonl").open("w") as rows:
            for sample in ss.shards(corpus("web")[:2]):
                Path(scratch, name := f"{sample['__key__']}.jpg").write_bytes(sample["jpeg"])
                print(json.dumps({"image": name}), file=rows)
        images = ss.manifest(rows.name, files="image").decode_image(512, crop="fit")
        warm, numbers = images.cache(f"{scratch}/warm"), itertools.count()
        drain(warm)
        rates = race(
            {
                "no cache": lambda: drain(images),
                "cold": lambda: drain(images.cache(f"{scratch}/{next(numbers)}")),
                "warm": lambda: drain(warm),
            }
        )
    return {
        "samples/s": rates,
        **{f"warm over {base}": ratio(rates, "warm", base) for base in ("cold", "no cache")},
    }
