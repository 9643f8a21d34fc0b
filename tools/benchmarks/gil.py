"""How long the loader's process holds the GIL for each sample, and in which part.

py-spy samples only the thread that holds it. Imports and the start of the workers are left out.
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import streamshards as ss

from .measuring import CORES, corpus, drain, reference_job

_SAMPLES_A_SECOND = 500
_EPOCHS = {"small": 8, "web": 2}
_IN_A_PASS = re.compile(r"\(streamshards/(concurrency|loader|runtime/threads)\.py")
_PARTS = {
    "reading and shuffling": r"transport/|sources/(?!text)|order/(?!grouping)|seeds",
    "images": r"stages/(image|jpeg|resize|geometry|pillow)",
    "text": r"stages/(text|token)|sources/text",
    "batching": r"stages/(batch|blocks)|order/grouping",
    "to and from children": r"runtime/processes",
    "threads and queues": r"",
}


def microseconds_a_sample(kind: str, processes: int) -> dict[str, float]:
    with tempfile.NamedTemporaryFile("r") as profile:
        sampler = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking"]
        options = [f"--rate={_SAMPLES_A_SECOND}", "--format=raw", f"--output={profile.name}"]
        job = [sys.executable, "-m", __name__, kind, str(processes)]
        done = subprocess.run([*sampler, *options, "--", *job], capture_output=True, text=True)
        stacks = [line.rpartition(" ") for line in profile.read().splitlines()]
    samples = next(int(line) for line in done.stdout.splitlines() if line.isdecimal())
    # A stack that changed while it was read is dropped, though the GIL was held.
    ((taken, dropped),) = re.findall(r"Samples: (\d+) Errors: (\d+)", done.stdout)
    each = 1e6 / _SAMPLES_A_SECOND / samples * (1 + int(dropped) / int(taken))
    parts: Counter[str] = Counter()
    for stack, _, times in stacks:
        if _IN_A_PASS.search(stack) and not re.search(r"importlib|Executor\.prepare", stack):
            file = re.findall(r"\(streamshards/(\S+)\.py", stack)[-1]
            parts[next(part for part in _PARTS if re.match(_PARTS[part], file))] += int(times)
    return {
        part: round(times * each, 1) for part, times in [("all", parts.total()), *parts.items()]
    }


def measure() -> dict[str, Any]:
    for kind in _EPOCHS:
        corpus(kind)
    return {
        f"{kind}, {name}": microseconds_a_sample(kind, processes)
        for kind in _EPOCHS
        for name, processes in (("threads", 0), ("processes", CORES))
    }


if __name__ == "__main__":
    shards = corpus(sys.argv[1]) * _EPOCHS[sys.argv[1]]
    print(drain(reference_job(ss.shards(shards).shuffle(1000)), processes=int(sys.argv[2])))
