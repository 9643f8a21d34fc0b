"""The figures that we aim for, and a table that sets a run beside them."""

import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple


class Target(NamedTuple):
    """`keys` lead to the figure among those of the benchmark."""

    job: str
    benchmark: str
    keys: tuple[str, ...]
    least: float = 0
    most: float = 0


_BEST, _FAST = "over the best stock peer", "fast=True over the best stock peer"
_HELD, _RELEASE = "microseconds a sample", "over the release"
_LIBRARIES, _LAST = "libraries over the release", "kernel over the last release"
_BETTER = "over the better peer"
_REACHES = "share of the junk that reaches a caption"
_HARMED = "share of the good that is dropped or harmed"
_MERGED, _TENFOLD = "percent of distinct pictures called duplicates", "time over that of a million"
_READ, _PLAIN = "over reading alone", "time over a plain export"
_FILLED = "share of the rows that is filled"
TARGETS = (
    Target("Reference, small, over the best stock peer", "throughput", ("small", _BEST), 4.0),
    Target("The same, against 15% more than 0.2.0 had", "throughput", ("small", _BEST), 3.68),
    Target("Reference, web, over the best stock peer", "throughput", ("web", _BEST), 2.5),
    Target("The same with fast=True", "throughput", ("web", _FAST), 3.0),
    Target("Reference, small, over the last release", "kernel", ("small", _LAST), 1.15),
    Target("Random crop, small, over the best stock peer", "augmenting", ("small", _BEST), 4.0),
    Target("Random crop, web, over the best stock peer", "augmenting", ("web", _BEST), 2.4),
    Target("The same with fast=True", "augmenting", ("web", _FAST), 2.5),
    Target("DINO's views, small, over the better peer", "recipes", ("views, small", _BETTER), 6),
    Target("DINO's views, web, over the better peer", "recipes", ("views, web", _BETTER), 4),
    Target("RandAugment, over webdataset", "recipes", ("RandAugment", "over webdataset"), 1.8),
    Target("8 lanes, over no lanes", "recipes", ("lanes", "over no lanes"), 0.95),
    Target("No kernel, small, over the first release", "kernel", ("small", _LIBRARIES), 1),
    Target("No kernel, web, over the first release", "kernel", ("web", _LIBRARIES), 1),
    Target("Reading from S3, over the first release", "stores", ("S3", _RELEASE), 5),
    Target("Reading over HTTP, over the first release", "stores", ("HTTP", _RELEASE), 4),
    Target("Peak memory, over webdataset", "memory", ("over webdataset",), most=1),
    Target("Microseconds under the GIL, small", "gil", ("small, threads", _HELD), most=40),
    Target("Microseconds under the GIL, web", "gil", ("web, threads", _HELD), most=40),
    Target("GIL time, over the last release", "gil", ("against 0.2.0", "share"), most=0.5),
    Target("Served images a second, over the last release", "server", ("over 0.2.0",), 2),
    Target("Share of junk alt-text in captions", "names", ("held out, junk", _REACHES), most=0.1),
    Target("Share of good alt-text lost", "names", ("held out, junk", _HARMED), most=0.05),
    Target("Share of copies found", "cleaning", ("copies", "share of the copies found"), 0.98),
    Target("Percent of distinct pictures merged", "cleaning", ("copies", _MERGED), most=0.1),
    Target("Hashing web, over imagehash", "cleaning", ("hashing", "over imagehash"), 2.5),
    Target("Grouping 10 million, peak MB", "cleaning", ("grouping", "peak MB"), most=2000),
    Target("Its time, over that of a million", "cleaning", ("grouping", _TENFOLD), most=15),
    Target("image_info, small, over reading", "cleaning", ("image_info, small", _READ), 0.7),
    Target("image_info, web, over reading", "cleaning", ("image_info, web", _READ), 0.7),
    Target("Time of a shuffled export", "cleaning", ("shuffled export", _PLAIN), most=2.5),
    Target("Conversations, over datasets", "conversations", ("speed", "over datasets"), 1.3),
    Target("Share of their rows that is filled", "conversations", ("packing", _FILLED), 0.98),
    Target("Their peak MB", "conversations", ("peak MB",), most=3800),
    Target("FLAC, over webdataset with soundfile", "sound", ("flac", "over webdataset"), 1),
    Target("Share lost by a busy loop", "processes", ("busy loop", "default", "lost"), most=0.1),
)


def table(figures: Mapping[str, Any]) -> str:
    """Of the benchmarks and parts that ran. Empty if none of them has a target."""
    rows = []
    for job, benchmark, keys, least, most in TARGETS:
        if keys[0] in figures.get(benchmark, ()):
            found = functools.reduce(operator.getitem, keys, figures[benchmark])
            target = f"at most {most}" if most else f"at least {least}"
            is_met = found <= most if most else found >= least
            rows.append((job, f"{found:.2f}", target, "met" if is_met else "missed"))
    rows = rows and [("Job", "Measured", "Target", ""), *rows]
    return "\n".join("{:46}{:>8}  {:14}{}".format(*row).rstrip() for row in rows)
