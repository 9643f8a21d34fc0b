"""Rewrite the alt-text of each image into a fuller caption.

examples:
  streamshards caption 'data/{00000..09999}.tar' --out captions/
  streamshards caption data/ --out captions/ --prompt 'Improve this caption: {alt}'
  torchrun --nproc-per-node 8 -m streamshards caption data/ --out captions/

Kill it at any moment; the same command goes on where it stopped.
"""

import argparse
import dataclasses
import inspect
import os
import pkgutil
import sys
from typing import Any

from ..core.errors import ConfigError, describe
from ..distributed.ranks import variable
from ..distributed.torchrun import ending_together
from ..jobs.caption.huggingface import DEFAULT_MODEL, DTYPES, HuggingFaceCaptioner
from ..jobs.caption.job import CaptionError, caption
from . import common

_JOB = (
    "field",
    "batch_size",
    "seed",
    "overwrite",
    "rank",
    "world_size",
    "engine",
    "actors",
    "workers",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_shards(parser)
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="gets one JSON file a shard")
    add("--field", default="caption", help="the caption's name in the output (default: caption)")
    add("--overwrite", action="store_true", help="redo what other settings or shards gave")
    common.add_output(parser)

    group = parser.add_argument_group("model")
    choose = group.add_mutually_exclusive_group().add_argument
    choose("--model", help=f"an image-text-to-text model or folder (default: {DEFAULT_MODEL})")
    choose("--captioner", metavar="MODULE:NAME", help="a function or class that makes your own")
    add = group.add_argument
    add("--prompt", help="{alt} stands for the alt-text, cut to 128 tokens")
    add("--plain-prompt", help="for images without alt-text")
    add("--batch-size", type=common.positive, default=8, help="(default: 8)")
    add("--max-new-tokens", type=int, help=f"(default: {HuggingFaceCaptioner.max_new_tokens})")
    add("--temperature", type=float, help="(default: 0, which is greedy)")
    add("--top-p", type=float, help="(default: 1)")
    add("--seed", type=int, default=0, help="(default: 0)")
    add("--device", help="(default: this rank's GPU, else the CPU)")
    add("--dtype", choices=DTYPES, help="(default: 16 bits on a GPU, float32 on the CPU)")
    add("--split-images", action="store_true", default=None, help="tile images: finer, slower")

    add = parser.add_argument_group("many machines").add_argument
    add("--rank", type=int, help="(default: from torchrun or Slurm)")
    add("--world-size", type=int)
    add("--engine", choices=("local", "ray"), default="local")
    add("--actors", type=common.positive, help="Ray actors (default: one a GPU, else one)")
    add("--workers", type=int, help="threads that prepare batches (default: up to 4)")


def run(options: argparse.Namespace) -> int:
    with ending_together():
        return _run(options)


def _run(options: argparse.Namespace) -> int:
    names = (*_JOB, *(field.name for field in dataclasses.fields(HuggingFaceCaptioner)))
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    if options.captioner:
        given["model"] = _make_captioner(options.captioner)
    failure = None
    try:
        summary = caption(
            common.spec_of(options),
            options.out,
            progress=not options.quiet and not variable("LOCAL_RANK", 0),
            **given,
            **common.shard_options(options),
        )
    except CaptionError as error:
        summary, failure = error.summary, error
    rank = f"rank {summary.rank} of {summary.world_size}: " if summary.world_size > 1 else ""
    line = (
        f"{rank}{summary.done} shards done, {summary.already_done} done before, "
        f"{len(summary.failed)} failed; {summary.captions} captions, "
        f"{summary.skipped} samples skipped"
    )
    common.report(options, dataclasses.asdict(summary), [line])
    if failure:
        common.say(*f"streamshards: {failure}".split("\n"), file=sys.stderr)
    sys.stdout.flush()
    return common.FAULTS if failure else common.OK


def _make_captioner(name: str) -> Any:
    sys.path.append(os.getcwd())
    try:
        make = pkgutil.resolve_name(name)
        inspect.signature(make).bind()
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ConfigError(
            f"--captioner {name} must name a function or class of no arguments: {describe(error)}"
        ) from None
    return make()
