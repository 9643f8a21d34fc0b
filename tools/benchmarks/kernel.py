"""The reference job with the image kernel, without it, and in the earlier releases.

The share of entropy decoding is the kernel's time for a few pixels over its time for the job's.
"""

import contextlib
import functools
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import streamshards as ss

from .measuring import LAST_RELEASE, RELEASE, checkout_of_the_release, corpus, race, ratio

# Given a line of shards, it runs the job on the package in its working folder.
_RUNNER = """
import sys
if sys.argv[1] == "libraries":
    sys.modules["streamshards.transforms.image._kernel"] = None
    sys.modules["streamshards.sources.tar._plain_members"] = None
import streamshards as ss
from tools.benchmarks.measuring import drain, reference_job
for line in sys.stdin:
    print(drain(reference_job(ss.shards(line.strip().split("\\t")))), flush=True)
"""


def run(runner: Any, shards: list[str]) -> int:
    print(*map(os.path.abspath, shards), sep="\t", file=runner.stdin, flush=True)
    return int(runner.stdout.readline())


def share_of_entropy_decoding(shard: str) -> float:
    from streamshards.transforms.image import geometry, jpeg, jpeg_chunks, native

    corner = geometry.Axis((0, 8), 4, (0, 4))
    framing = geometry.Framing(224, "center", (1, 1), (1, 1), 0)
    seconds = [0.0, 0.0]
    for sample in ss.shards(shard).loader(workers=0):
        header = jpeg.read_header(sample["jpeg"], False)
        plan = jpeg_chunks.plan_for(header, framing, False, 0)
        cut = geometry.CropPlan(corner, corner)
        packed = native.packed_plan(header, cut, plan.turn, plan.decoding)
        for index, each in enumerate((plan._replace(packed=packed, upright_shape=(4, 4)), plan)):
            start = time.thread_time()
            jpeg_chunks.decode_all([sample["jpeg"]], [each])
            seconds[index] += time.thread_time() - start
    return round(seconds[0] / seconds[1], 2)


def on(kind: str) -> dict[str, Any]:
    folders = {"kernel": Path.cwd(), "libraries": Path.cwd()}
    folders |= {commit: checkout_of_the_release(commit) for commit in (RELEASE, LAST_RELEASE)}
    options: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    options["env"] = os.environ | {"PYTHONPATH": str(Path.cwd())}
    shards = corpus(kind)[: 2 if kind == "web" else None]
    with contextlib.ExitStack() as stack:
        runners = {
            name: stack.enter_context(
                subprocess.Popen([sys.executable, "-c", _RUNNER, name], cwd=folder, **options)
            )
            for name, folder in folders.items()
        }
        for runner in runners.values():
            run(runner, corpus("small")[:1])
        runs = {name: functools.partial(run, each, shards) for name, each in runners.items()}
        rates = race(runs, rounds=5)
    return {
        "samples/s": rates,
        "kernel over the release": ratio(rates, "kernel", RELEASE),
        "kernel over the last release": ratio(rates, "kernel", LAST_RELEASE),
        "libraries over the release": ratio(rates, "libraries", RELEASE),
        "share of entropy decoding": share_of_entropy_decoding(shards[0]),
    }


PARTS = {kind: functools.partial(on, kind) for kind in ("small", "web")}
