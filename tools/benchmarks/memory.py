"""Peak memory of the reference job, as the proportional set size of all its processes."""

import contextlib
import subprocess
import sys
import time
from typing import Any

import psutil

import streamshards as ss

from .measuring import corpus, count, drain, reference_job


def peak_megabytes(*arguments: str) -> int:
    peak = 0
    with subprocess.Popen([sys.executable, "-m", __name__, *arguments]) as job:
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                parent = psutil.Process(job.pid)
                family = (parent, *parent.children(recursive=True))
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.1)
    assert job.returncode == 0
    return peak >> 20


def measure() -> dict[str, Any]:
    corpus("small")
    return {
        "imports alone": peak_megabytes("nothing", "1"),
        "webdataset": peak_megabytes("webdataset", "1"),
        "streamshards": peak_megabytes("threads", "1"),
        "streamshards, ten times the shards": peak_megabytes("threads", "10"),
        "streamshards, processes": peak_megabytes("processes", "1"),
    }


if __name__ == "__main__":
    from . import peers  # in every job, so that all have the same imports

    way, shards = sys.argv[1], corpus("small") * int(sys.argv[2])
    if way == "webdataset":
        count(peers.webdataset(shards))
    elif way != "nothing":
        drain(reference_job(ss.shards(shards)), processes=peers.CORES * (way == "processes"))
