"""What the commands that run a job share."""

import argparse
import sys
from typing import Any

from ..distributed.ranks import variable
from ..io.opening import Transport
from ..jobs.engine.options import RunOptions
from ..jobs.engine.summary import JobError, Summary
from ..sidecars.rows import FORMATS
from . import common

_UNSET = {"split": "first-dot", "require": [], "retries": Transport.retries}
_UNSET |= {"timeout": Transport.timeout, "allow_outside": False}


def add_input(parser: argparse.ArgumentParser, has_text: bool = True, nargs: str = "+") -> None:
    common.add_shards(parser, nargs=nargs)
    if has_text:
        parser.add_argument(
            "--alt-field", metavar="NAME", help="the member, JSON key or column with the alt-text"
        )
    add = parser.add_argument_group(
        "other input", "in place of SHARDS, name manifests (JSON, CSV) or one folder of images"
    ).add_argument
    add("--image-column", metavar="NAME", help="has the paths (default: image, file_name, ...)")
    add("--key-column", metavar="NAME", help="(default: the row's number)")
    add("--root", metavar="DIR", help="where the paths start (default: the manifest's folder)")
    add("--allow-outside", action="store_true", help="let paths lead out of that folder")


def add_rows(parser: argparse.ArgumentParser, needs_out: bool = True) -> None:
    add = parser.add_argument
    add("--out", required=needs_out, metavar="DIR", help="a folder or URL for one file a shard")
    add("--format", choices=FORMATS, default="json", help="(default: json)")
    add_run(parser, overwrite="redo what other settings or shards gave")


def add_run(parser: argparse.ArgumentParser, overwrite: str) -> None:
    add = parser.add_argument
    add("--overwrite", action="store_true", help=overwrite)
    add("--retry-skipped", action="store_true", help="try the skipped samples again")
    common.add_output(parser)
    add = parser.add_argument_group("many machines").add_argument
    add("--rank", type=int, help="(default: from torchrun or Slurm)")
    add("--world-size", type=int)
    add("--engine", choices=("local", "ray"), default="local")
    add("--actors", type=common.positive, help="Ray actors (default: one a GPU, else one)")
    add("--workers", type=int, help="threads that prepare batches (default: up to 4)")


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


def input_options(options: argparse.Namespace) -> dict[str, Any]:
    """Only those that were set, since each kind of input refuses the others' options."""
    found = common.shard_options(options)
    found |= given(options, "image_column", "key_column", "root", "allow_outside")
    return {name: value for name, value in found.items() if value != _UNSET.get(name)}


def run_options(options: argparse.Namespace) -> dict[str, Any]:
    progress = not options.quiet and not variable("LOCAL_RANK", 0)
    return given(options, "format", *RunOptions.names()) | {"progress": progress}


def row_options(options: argparse.Namespace) -> dict[str, Any]:
    return given(options, "alt_field") | input_options(options) | run_options(options)


def summary_line(summary: Summary, what: str) -> str:
    rank = f"rank {summary.rank} of {summary.world_size}: " if summary.world_size > 1 else ""
    return (
        f"{rank}{summary.done} shards done, {summary.already_done} done before, "
        f"{len(summary.failed)} failed; {summary.rows} {what}, {summary.skipped} samples skipped"
    )


def conclude(options: argparse.Namespace, summary: Summary, lines: list[str]) -> int:
    removed = [f"  {count} removed by {stage}" for stage, count in summary.removed.items()]
    common.report(options, vars(summary), [*lines, *removed])
    if summary.failed:
        common.say(*f"streamshards: {JobError(summary)}".split("\n"), file=sys.stderr)
    sys.stdout.flush()
    return common.FAULTS if summary.failed or (summary.tried and not summary.rows) else common.OK
