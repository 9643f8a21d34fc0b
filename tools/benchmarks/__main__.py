"""Runs the benchmarks named, or all that need no GPU. Prints their figures, then the targets."""

import argparse
import importlib
import json

from .measuring import FOLDER
from .targets import TARGETS, table

ON_THE_CPU = (
    "throughput",
    "augmenting",
    "recipes",
    "rivals",
    "kernel",
    "pixels",
    "overheads",
    "gil",
    "processes",
    "memory",
    "training",
    "stores",
    "shapes",
    "curating",
    "export",
    "cache",
    "caption",
    "server",
    "names",
)
NAMES = (*ON_THE_CPU, "gpu", "chart", "targets")

parser = argparse.ArgumentParser(prog="tools/benchmark", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
figures, names = {}, []
for name in parser.parse_args().names or ON_THE_CPU:
    if name not in NAMES:
        parser.error(f"there is no benchmark {name}")
    names += [target.benchmark for target in TARGETS] if name == "targets" else [name]
FOLDER.mkdir(exist_ok=True)
for name in dict.fromkeys(names):
    figures[name] = importlib.import_module(f"{__package__}.{name}").measure()
    text = json.dumps(figures[name], indent=1)
    (FOLDER / f"{name}.json").write_text(text)
    print(name, text, flush=True)
print(table(figures))
