"""Copy overlap, GPU against CPU decoding, views, scaling over cores, and the installed peers.

It needs a CUDA device and no network. A part that fails, crashes or hangs loses only its figures.
"""

import argparse
import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_LONGEST_PART = 100


def run_part(folder: str, arguments: list[str], cores: list[int], seconds: float) -> Any:
    if seconds <= 0:
        return {"failed": "no time was left"}
    child = subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.gpu_parts", folder, *arguments],
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
        process_group=0,
    )
    try:
        if code := child.wait(seconds):
            return {"failed": f"exit status {code}"}
    except subprocess.TimeoutExpired:
        return {"failed": f"not done after {seconds:.0f} s"}
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # with the workers that it may have left
        child.wait()
    return json.loads(Path(folder, "figures.json").read_text())


def measure(seconds: float = 420, rehearse: bool = False) -> dict[str, Any]:
    cores, deadline = sorted(os.sched_getaffinity(0)), time.monotonic() + seconds
    names = ("inputs", "copies", "decoding small", "decoding web", "views")
    parts = [(name, name, cores) for name in names]
    parts += [(f"scaling {n}", "scaling", cores[:n]) for n in (16, 1, 8, 4, 2) if n <= len(cores)]
    parts += [(name, name, cores) for name in ("peers small", "peers web")]
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for label, name, given in parts:
            arguments, start = (
                ["rehearsal" if rehearse else "full", *name.split()],
                time.monotonic(),
            )
            allowed = math.inf if rehearse else min(_LONGEST_PART, deadline - start)
            figures[label] = found = run_part(folder, arguments, given, allowed)
            print(f"{label} ({time.monotonic() - start:.0f} s): {json.dumps(found)}", flush=True)
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=420, help="when to give up")
    parser.add_argument(
        "--rehearse", action="store_true", help="on the CPU, at tiny sizes, with no time limit"
    )
    figures = measure(**vars(options := parser.parse_args()))
    out = Path(".benchmarks", "gpu-rehearsal.json" if options.rehearse else "gpu.json")
    out.parent.mkdir(exist_ok=True)
    out.write_text(json.dumps(figures, indent=1))
    failed = [label for label, found in figures.items() if "failed" in found]
    sys.exit(f"these parts failed: {', '.join(failed)}" if failed else 0)
