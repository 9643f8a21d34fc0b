"""The caption command against a stub server: busy slots, images a second, and memory."""

import base64
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import requests

import streamshards as ss
from streamshards.jobs.caption.server.client import ChatClient

from .measuring import FOLDER, LAST_RELEASE, checkout_of_the_release, corpus

SLOTS, SHARDS, SAMPLES_A_SHARD, TIMES = 64, 40, 50, 6
ROUNDS = 3


@contextlib.contextmanager
def stub(shortest: float, longest: float) -> Iterator[str]:
    program = Path(__file__).with_name("stub_server.py")
    command = [sys.executable, program, *map(str, (SLOTS, shortest, longest))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/v1"  # type: ignore[union-attr]
        finally:
            server.kill()


def run(shards: list[str], url: str, checkout: Path | None = None) -> dict[str, float]:
    """The stub's report, with the CPU time and the peak memory of the job's process."""
    with tempfile.TemporaryDirectory(dir=FOLDER) as out:
        command = [sys.executable, "-m", "streamshards", "caption", "--out", os.path.abspath(out)]
        command += map(os.path.abspath, shards)
        command += ["--server", url, "--model=stub", f"--concurrency={SLOTS}", "--quiet"]
        job = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=checkout)
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise RuntimeError("the job failed")
    used = {"cpu": usage.ru_utime + usage.ru_stime, "megabytes": usage.ru_maxrss / 1024}
    return {**requests.get(url, timeout=60).json(), **used}


def linked(shards: list[str], times: int, folder: str) -> list[str]:
    """The same shards under more names."""
    os.makedirs(folder)
    for number, shard in enumerate(shards * times):
        os.link(shard, f"{folder}/{number}.tar")
    return [folder]


def client_milliseconds(url: str, shard: str) -> float:
    """The CPU time of one request in the client, with a body of the job's size."""
    images = [sample["jpeg"] for sample in ss.shards(shard)]
    client = ChatClient([url], None, 60)
    client.send(url, b"{}")
    bodies = list(map(base64.b64encode, images))
    start = time.process_time()
    for body in bodies:
        client.send(url, body)
    return 1000 * (time.process_time() - start) / len(bodies)


def instant_rates(url: str, checkouts: dict[str, Path | None]) -> dict[str, int]:
    """Median images a second, from the first request to the last reply."""
    rates: dict[str, list[float]] = {name: [] for name in checkouts}
    for name in [*checkouts] * ROUNDS:
        report = run(corpus("small"), url, checkouts[name])
        rates[name].append(report["requests"] / report["seconds"])
    return {name: round(statistics.median(each)) for name, each in rates.items()}


def measure() -> dict[str, Any]:
    checkouts = {"now": None, "0.2.0": checkout_of_the_release(LAST_RELEASE)}
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        source = ss.shards(corpus("small")).take(SHARDS * SAMPLES_A_SHARD)
        short = ss.write(source, f"{scratch}/short", shard_samples=SAMPLES_A_SHARD)
        with stub(0.05, 1.5) as url:
            slow = {name: run(short, url, folder) for name, folder in checkouts.items()}
        with stub(0, 0) as url:
            few, many = run(short, url), run(linked(short, TIMES, f"{scratch}/many"), url)
            rates = instant_rates(url, checkouts)
            client = client_milliseconds(url, corpus("small")[0])
    each = (many["cpu"] - few["cpu"]) / (many["requests"] - few["requests"])
    return {
        "share of slots busy": {name: round(each["busy"], 3) for name, each in slow.items()},
        "images/s with instant replies": rates,
        "over 0.2.0": round(rates["now"] / rates["0.2.0"], 2),
        "CPU ms an image": {"job": round(1000 * each, 2), "client alone": round(client, 2)},
        "peak MB with slow replies": {name: round(x["megabytes"]) for name, x in slow.items()},
        "peak MB by number of shards": {
            SHARDS: round(few["megabytes"]),
            SHARDS * TIMES: round(many["megabytes"]),
        },
    }
