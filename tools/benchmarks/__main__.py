"""Runs the benchmarks named, or all that need no GPU, and prints their figures as JSON."""

import argparse
import importlib
import json

from .measuring import FOLDER

ON_THE_CPU = (
    "throughput",
    "augmenting",
    "pixels",
    "overheads",
    "gil",
    "processes",
    "memory",
    "training",
    "stores",
    "shapes",
    "curating",
    "cache",
    "caption",
    "server",
    "names",
)

parser = argparse.ArgumentParser(prog="tools/benchmark", description=__doc__)
parser.add_argument(
    "names", nargs="*", metavar="NAME", help=", ".join((*ON_THE_CPU, "gpu", "chart"))
)
for name in parser.parse_args().names or ON_THE_CPU:
    if name not in (*ON_THE_CPU, "gpu", "chart"):
        parser.error(f"there is no benchmark {name}")
    FOLDER.mkdir(exist_ok=True)
    figures = json.dumps(importlib.import_module(f"{__package__}.{name}").measure(), indent=1)
    (FOLDER / f"{name}.json").write_text(figures)
    print(name, figures, flush=True)
