"""Runs the benchmarks named, or all that need no GPU. Prints their figures, then the targets.

NAME:WORD runs only those parts of a long benchmark that have WORD in their names, and keeps its
other figures. `table` sets all figures that are kept from earlier runs beside their targets.
"""

import argparse
import importlib
import json
from typing import Any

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
    "conversations",
    "sound",
    "real_models",
    "curating",
    "export",
    "cleaning",
    "cache",
    "caption",
    "server",
    "names",
)
NAMES = (*ON_THE_CPU, "gpu", "chart", "targets", "table")


def kept(name: str) -> Any:
    path = FOLDER / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def measure(name: str, word: str) -> Any:
    """A benchmark is a module with `measure()`, or with `PARTS`, which names several of those."""
    module = importlib.import_module(f"{__package__}.{name}")
    parts = {part: run for part, run in getattr(module, "PARTS", {}).items() if word in part}
    if word and not parts:
        parser.error(f"{name} has no part with {word!r} in its name")
    found = {part: run() for part, run in parts.items()} or module.measure()
    (FOLDER / f"{name}.json").write_text(
        json.dumps(kept(name) | found if word else found, indent=1)
    )
    print(name, json.dumps(found, indent=1), flush=True)
    return found


parser = argparse.ArgumentParser(prog="tools/benchmark", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
with_targets = [(target.benchmark, "") for target in TARGETS]
figures: dict[str, Any] = {}
runs = []
for argument in parser.parse_args().names or ON_THE_CPU:
    name, _, word = argument.partition(":")
    if name not in NAMES:
        parser.error(f"there is no benchmark {name}")
    runs += with_targets if name == "targets" else [(name, word)]
FOLDER.mkdir(exist_ok=True)
for name, word in dict.fromkeys(runs):
    if name == "table":
        figures = {each: kept(each) for each, _ in with_targets}
    else:
        found = measure(name, word)
        figures[name] = figures.get(name, {}) | found if word else found
print(table(figures))
