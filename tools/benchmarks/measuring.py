"""What the benchmarks share: the corpora, the reference job, and interleaved timing."""

import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import streamshards as ss

FOLDER = Path(".benchmarks")
SAMPLES_A_SHARD = 512
RELEASE, LAST_RELEASE = "776d3d6", "cdaf78f"
CORES = len(os.sched_getaffinity(0))
# Returns how many items it has handled, or gives the size of each batch as it comes.
Runner = Callable[[], int | Iterable[int]]


def corpus(kind: str) -> list[str]:
    if not (FOLDER / kind).exists():
        from .corpus import write_corpus

        write_corpus(kind, FOLDER / f"{kind}.partial", per_shard=SAMPLES_A_SHARD)
        (FOLDER / f"{kind}.partial").rename(FOLDER / kind)
    return [str(url) for url in ss.list_shards(FOLDER / kind)]


def shards_to_race(kind: str) -> list[str]:
    """Half of `web` takes a peer longer than all of `small`."""
    return corpus(kind)[: 4 if kind == "web" else None]


def checkout_of_the_release(commit: str = RELEASE) -> Path:
    """With its image kernel, if it has one."""
    if not (folder := FOLDER.resolve() / commit).exists():
        archive = subprocess.check_output(["git", "archive", commit])
        (partial := folder.with_suffix(".partial")).mkdir(exist_ok=True)
        subprocess.run(["tar", "-x", "-C", partial, "--exclude=tools"], input=archive, check=True)
        if (partial / "setup.py").exists():
            build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
            subprocess.run(build, cwd=partial, check=True)
        (partial / FOLDER).symlink_to(FOLDER.resolve())
        partial.rename(folder)
    return folder


@functools.cache
def gpt2_tokenizer() -> Any:
    from transformers import AutoTokenizer

    name = os.environ.get("BENCHMARK_TOKENIZER", "openai-community/gpt2")
    return AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")


def reference_job(source: ss.Pipeline, **image_options: Any) -> ss.Pipeline:
    decoded = source.decode_image(224, **image_options).alt_text()
    return decoded.tokenize(gpt2_tokenizer(), length=128).keep("image", "input_ids").batch(128)


def count(items: Iterable[Any]) -> int:
    return sum(1 for _ in items)


def drain(pipeline: ss.Pipeline, **options: Any) -> int:
    with pipeline.loader(**options) as loader:
        count(loader)
    return int(loader.stats()["delivered"])


def rate_of(runner: Runner) -> float:
    """A peer is timed up to its last batch, since DALI goes on into the next epoch."""
    start, items = time.perf_counter(), 0
    sizes = runner()
    for size in sizes if isinstance(sizes, Iterable) else [sizes]:
        items, end = items + size, time.perf_counter()
    return items / (end - start)


def race(runners: Mapping[str, Runner], rounds: int = 3) -> dict[str, float]:
    """Median items a second."""
    rates: dict[str, list[float]] = {name: [] for name in runners}
    for turn in range(rounds):
        for name in list(runners)[:: -1 if turn % 2 else 1]:
            rates[name].append(rate_of(runners[name]))
    return {name: round(statistics.median(each), 3) for name, each in rates.items()}


def ratio(rates: Mapping[str, float], name: str, base: str) -> float:
    return round(rates[name] / rates[base], 3)
