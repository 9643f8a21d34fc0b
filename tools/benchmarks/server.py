"""The caption command against a stub server: busy slots, images a second, and memory."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import requests

import streamshards as ss

from .measuring import FOLDER, corpus

SLOTS, SHARDS, SAMPLES_A_SHARD = 64, 40, 50


@contextlib.contextmanager
def stub(shortest: float, longest: float) -> Iterator[str]:
    program = Path(__file__).with_name("stub_server.py")
    command = [sys.executable, program, *map(str, (SLOTS, shortest, longest))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/v1"  # type: ignore[union-attr]
        finally:
            server.kill()


def run(shards: list[str], url: str) -> dict[str, float]:
    """The stub's report, with the peak memory of the job's process."""
    with tempfile.TemporaryDirectory(dir=FOLDER) as out:
        command = [sys.executable, "-m", "streamshards", "caption", *shards, "--out", out]
        command += ["--server", url, "--model=stub", f"--concurrency={SLOTS}", "--quiet"]
        job = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise RuntimeError("the job failed")
    return {**requests.get(url, timeout=60).json(), "megabytes": usage.ru_maxrss / 1024}


def linked(shards: list[str], times: int, folder: str) -> list[str]:
    """The same shards under more names."""
    os.makedirs(folder)
    for number, shard in enumerate(shards * times):
        os.link(shard, f"{folder}/{number}.tar")
    return [folder]


def measure() -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        source = ss.shards(corpus("small")).take(SHARDS * SAMPLES_A_SHARD)
        short = ss.write(source, f"{scratch}/short", shard_samples=SAMPLES_A_SHARD)
        with stub(0.05, 1.5) as url:
            slow = run(short, url)
        with stub(0, 0) as url:
            twice = linked(corpus("small"), 2, f"{scratch}/twice")
            instant = [run(twice, url) for _ in range(3)]
            memory = {
                SHARDS * times: round(
                    run(linked(short, times, f"{scratch}/{times}"), url)["megabytes"]
                )
                for times in (1, 4, 16)
            }
    return {
        "share of slots busy": round(slow["busy"], 3),
        "images/s with instant replies": round(
            statistics.median(each["requests"] / each["seconds"] for each in instant)
        ),
        "peak MB by number of shards": memory,
    }
