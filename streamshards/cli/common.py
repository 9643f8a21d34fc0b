"""What the commands share: arguments, and output that is safe for a terminal."""

import argparse
import contextlib
import itertools
import json
import logging
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO, TypeVar

from tqdm import tqdm

from ..api.loader import Loader
from ..api.pipeline import Pipeline
from ..api.starters import shards_or_tables
from ..core.errors import BadData, ConfigError, Skip, describe
from ..core.limits import DEFAULT_LIMITS
from ..core.masking import mask, printable
from ..core.urls import scheme_of
from ..io.listing import expand
from ..io.opening import Transport
from ..io.text import decode_text, read_whole
from ..jobs.inputs import is_manifest
from ..transforms.image import jpeg_damage

T = TypeVar("T")
OK, FAULTS, USAGE = 0, 1, 2


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_split(parser: Any) -> None:
    parser.add_argument(
        "--split",
        choices=("first-dot", "last-dot"),
        default="first-dot",
        help="where a file's name splits into key and field (default: first-dot)",
    )


def add_shards(parser: argparse.ArgumentParser, pairs: bool = True, nargs: str = "+") -> None:
    parser.add_argument(
        "shards",
        nargs=nargs,
        metavar="SHARDS",
        help="tars or Parquet files: paths, folders, globs, brace ranges, URLs, pipe: commands, - "
        "for a tar on standard input, or @FILE for a list of them, one a line (@- reads the list "
        "from standard input)",
    )
    group = parser.add_argument_group("reading")
    add_split(group)
    if pairs:
        group.add_argument(
            "--require",
            action="append",
            default=[],
            metavar="FIELD",
            help="a member that every sample has, for unsorted streams; may be repeated",
        )
    group.add_argument("--retries", type=int, default=Transport.retries, help="after a broken read")
    group.add_argument(
        "--timeout", type=float, default=Transport.timeout, help="seconds of silence"
    )


def add_output(parser: argparse.ArgumentParser, reports: bool = True) -> None:
    if reports:
        parser.add_argument("--json", action="store_true", help="report as JSON")
    parser.add_argument("--quiet", action="store_true", help="show no progress")


def spec_of(options: argparse.Namespace) -> list[str]:
    spec: list[str] = []
    for entry in options.shards:
        spec += _listed(entry[1:]) if entry.startswith("@") else [entry]
    return spec


def _listed(path: str) -> list[str]:
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            data = read_whole(file, DEFAULT_LIMITS, "member_bytes")
        lines = [line.strip() for line in decode_text(data).splitlines()]
    except (OSError, BadData) as error:
        raise ConfigError(f"cannot read the list of shards {path}: {describe(error)}") from None
    lines = [line for line in lines if line and not line.startswith("#")]
    if any(scheme_of(url) == "pipe" for line in lines for url in expand(line, DEFAULT_LIMITS)):
        raise ConfigError(f"the list {path} is data, so it cannot hold pipe: commands")
    return lines


def shard_options(options: argparse.Namespace) -> dict[str, Any]:
    names = "split", "require", "retries", "timeout"
    return {name: getattr(options, name) for name in names if name in options}


def shards_of(options: argparse.Namespace) -> list[str]:
    """For the commands that read no manifest, which would otherwise pass for a broken tar."""
    if manifest := next(filter(is_manifest, spec := spec_of(options)), None):
        raise ConfigError(
            f"this command reads tars and Parquet, and {mask(manifest)} is a manifest. "
            "`streamshards export` makes tars of it, and names the rows that it cannot read"
        )
    return spec


def open_shards(options: argparse.Namespace) -> Pipeline:
    return shards_or_tables(shards_of(options), **shard_options(options))


def lenient_loader(pipeline: Pipeline, workers: int | None = None) -> Loader:
    """Reads everything and skips every fault, which the command then reports itself."""
    logging.getLogger("streamshards").setLevel(logging.ERROR)
    jpeg_damage.log.setLevel(logging.WARNING)  # doubtful pictures are not among the faults
    return pipeline.loader(
        rank=0, world_size=1, workers=workers, on_error="skip-shards", max_skipped=1
    )


def first_samples(loader: Loader, most: int | None, faults: list[Skip]) -> Iterator[Any]:
    """Up to `most` samples. Every fault met on the way is added to `faults`."""
    for shard, samples in loader.by_shard():
        for sample in itertools.islice(samples, most):
            most = most and most - 1
            yield sample
        faults += shard.skipped
        if most == 0:
            return


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def fault_line(fault: Skip) -> str:
    return f"{fault.url}: {'BROKEN' if fault.key is None else repr(fault.key)}: {fault.reason}"


def progress(
    things: Iterable[T], options: argparse.Namespace, unit: str, total: int | None = None
) -> Iterable[T]:
    """Shown on a terminal only."""
    return tqdm(things, unit=f" {unit}", total=total, leave=False, disable=options.quiet or None)


def say(*lines: str, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    for line in map(printable, lines):
        encoding = file.encoding or "utf-8"
        print(line.encode(encoding, "backslashreplace").decode(encoding), file=file)


def report(options: argparse.Namespace, content: dict[str, Any], lines: Iterable[str]) -> None:
    if options.json:
        print(json.dumps(content, indent=1))
    else:
        say(*lines)
