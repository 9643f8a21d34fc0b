"""How long the loader's process holds the GIL for each sample, and in which part.

`gil_clock.c` counts the processor time exactly. py-spy says where it goes; its own total can be
higher on a full machine, since it also counts a holder that is waiting for a core.
"""

import ctypes
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import streamshards as ss

from .measuring import (
    CORES,
    FOLDER,
    LAST_RELEASE,
    SAMPLES_A_SHARD,
    checkout_of_the_release,
    corpus,
    drain,
    reference_job,
)

CLOCK = FOLDER.resolve() / "gil_clock.so"
_SAMPLES_A_SECOND = 500
_EPOCHS = {"small": 4, "web": 1}
_IN_A_PASS = re.compile(r"\(streamshards/(core/concurrency|api/loader|runtime/workers/threads)\.py")
_PARTS = {
    "reading and shuffling": r"io/(?!text)|sources/|core/seeds|contracts/(node|position)",
    "images": r"transforms/image/",
    "text": r"transforms/text/|io/text",
    "batching": r"transforms/batching/|operators/batch",
    "to and from children": r"runtime/workers/(processes|mailbox)",
    "threads and queues": r"",
}


def job(kind: str, processes: int) -> list[str]:
    return [sys.executable, "-m", __name__, kind, str(processes)]


@functools.cache
def built_clock() -> str:
    source = Path(__file__).with_name("gil_clock.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", CLOCK, source, "-ldl"], check=True)
    return str(CLOCK)


def clocked(kind: str, processes: int, folder: Path | None = None) -> dict[str, float]:
    """The package is taken from the `folder`."""
    corpus(kind)
    environment = {**os.environ, "LD_PRELOAD": built_clock(), "PYTHONPATH": str(Path.cwd())}
    return json.loads(subprocess.check_output(job(kind, processes), env=environment, cwd=folder))


def over_the_last_release() -> dict[str, float]:
    folders = None, checkout_of_the_release(LAST_RELEASE)
    runs = [[clocked("small", 0, folder)["held"] for folder in folders] for _ in range(3)]
    now, then = map(statistics.median, zip(*runs))
    return {"now": round(now, 1), "0.2.0": round(then, 1), "share": round(now / then, 3)}


def sampled(kind: str, processes: int) -> dict[str, float]:
    with tempfile.NamedTemporaryFile("r") as profile:
        sampler = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking"]
        options = [f"--rate={_SAMPLES_A_SECOND}", "--format=raw", f"--output={profile.name}"]
        subprocess.run([*sampler, *options, "--", *job(kind, processes)], capture_output=True)
        stacks = [line.rpartition(" ") for line in profile.read().splitlines()]
    parts: Counter[str] = Counter()
    for stack, _, times in stacks:
        if _IN_A_PASS.search(stack) and not re.search(r"importlib|WorkerPool\.prepare", stack):
            file = re.findall(r"\(streamshards/(\S+)\.py", stack)[-1]
            parts[next(part for part in _PARTS if re.match(_PARTS[part], file))] += int(times)
    seconds = parts.total() / _SAMPLES_A_SECOND
    samples = len(corpus(kind)) * SAMPLES_A_SHARD * _EPOCHS[kind]
    shares = {part: round(times / parts.total(), 2) for part, times in parts.most_common()}
    return {"microseconds": round(seconds / samples * 1e6, 1), **shares}


def on(kind: str, processes: int) -> dict[str, Any]:
    runs = [clocked(kind, processes) for _ in range(3)]
    return {
        "microseconds a sample": round(statistics.median(run["held"] for run in runs), 1),
        "cores that it could feed": round(statistics.median(run["cores"] for run in runs)),
        "py-spy": sampled(kind, processes),
    }


PARTS = {"against 0.2.0": over_the_last_release} | {
    f"{kind}, {name}": functools.partial(on, kind, processes)
    for kind in _EPOCHS
    for name, processes in (("threads", 0), ("processes", CORES))
}


def run_job(kind: str, processes: int) -> None:
    pipeline = reference_job(ss.shards(corpus(kind) * _EPOCHS[kind]).shuffle(1000))
    if "LD_PRELOAD" not in os.environ:
        drain(pipeline, processes=processes)
        return
    held = ctypes.PyDLL(str(CLOCK)).seconds_held
    held.restype = ctypes.c_double
    check_clock(held)
    before, busy_before = held(), sum(os.times()[:4])
    samples = drain(pipeline, processes=processes)
    seconds, busy = held() - before, sum(os.times()[:4]) - busy_before
    print(json.dumps({"held": seconds / samples * 1e6, "cores": busy / seconds}))


def check_clock(held: Callable[[], float]) -> None:
    """Of a sum, which holds the GIL, and a compression, which does not, it must count the first."""
    noise = os.urandom(4 << 20)
    before, start = held(), time.thread_time()
    sum(range(5_000_000))
    summing = time.thread_time() - start
    zlib.compress(noise)
    if not 0.9 < (held() - before) / summing < 1.3:
        raise SystemExit(
            "this build of Python hides its calls for the GIL from a preloaded library"
        )


if __name__ == "__main__":
    run_job(sys.argv[1], int(sys.argv[2]))
