"""Peak memory of the reference job over all its processes, without the libraries' own files."""

import contextlib
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

import streamshards as ss

from .measuring import CORES, corpus, count, drain, ratio, reference_job


def bytes_in_use(parent: psutil.Process) -> int:
    """Each process's share of private and shared memory, and memory that is open but not mapped."""
    total = 0
    for process in (parent, *parent.children(recursive=True)):
        summary = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        total += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", summary)))
    files = Path(f"/proc/{parent.pid}/fd").iterdir()
    return total + sum(file.stat().st_size for file in files if "memfd:" in str(file.readlink()))


def peak_megabytes(*arguments: str, module: str = __name__) -> int:
    peak = 0
    with subprocess.Popen([sys.executable, "-m", module, *arguments]) as job:
        while job.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                peak = max(peak, bytes_in_use(psutil.Process(job.pid)))
            time.sleep(0.05)
    assert job.returncode == 0
    return peak >> 20


def measure() -> dict[str, Any]:
    corpus("small")
    jobs = {
        "imports alone": ("nothing", "1"),
        "webdataset": ("webdataset", "1"),
        "streamshards": ("threads", "1"),
        "streamshards, ten times the shards": ("threads", "10"),
        "streamshards, processes": ("processes", "1"),
    }
    rounds = [{name: peak_megabytes(*job) for name, job in jobs.items()} for _ in range(3)]
    peaks = {name: statistics.median(each[name] for each in rounds) for name in jobs}
    return {"MB": peaks, "over webdataset": ratio(peaks, "streamshards", "webdataset")}


if __name__ == "__main__":
    from . import peers

    way, shards = sys.argv[1], corpus("small") * int(sys.argv[2])
    if way == "webdataset":
        count(peers.webdataset(shards))
    elif way == "nothing":
        time.sleep(1)
    else:
        drain(reference_job(ss.shards(shards)), processes=CORES * (way == "processes"))
