"""Write one self-contained HTML page of thumbnails, with alt-text and captions.

It shows a conversation with its pictures, four frames of a video, and a player for a sound.

examples:
  streamshards preview data/00000.tar
  streamshards preview data/ --captions captions/ --random --samples 200 --out look.html
  streamshards preview data/ --captions small/ --captions large/ --flagged
  streamshards preview data/ --captions captions/ --scores scores/ --sort caption_score
  streamshards preview data/ --duplicates dups/
"""

import argparse
from pathlib import Path

from ..core.errors import ConfigError
from ..io.output.atomic import atomic_file, local_output
from . import common, job_arguments
from .preview_choice import RANDOM_SHARDS, Choice
from .preview_duplicates import groups_page
from .preview_page import card, page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job_arguments.add_input(parser, nargs="*")
    add = parser.add_argument
    add("--captions", action="append", default=[], metavar="DIR", help="twice for side by side")
    add("--scores", action="append", default=[], metavar="DIR", help="one for each --captions")
    add(
        "--duplicates",
        metavar="DIR",
        help="show groups that dedup found; local SHARDS may be left out",
    )
    add("--out", default="preview.html", help="(default: %(default)s)")
    add("--samples", type=common.positive, default=60, help="(default: 60)")
    add("--key", action="append", default=[], help="only this sample; may be repeated")
    add("--flagged", action="store_true", help="only samples with a flagged caption")
    order = parser.add_mutually_exclusive_group().add_argument
    order("--random", action="store_true", help=f"drawn from up to {RANDOM_SHARDS} shards")
    order("--sort", metavar="FIELD", help="those with the lowest values, such as of caption_score")
    add("--descending", action="store_true", help="with --sort, those with the highest")
    add("--seed", type=int, help="for --random (default: another draw each time)")
    common.add_output(parser, reports=False)


def run(options: argparse.Namespace) -> int:
    out = local_output(options.out)
    if out.is_dir():
        raise ConfigError(f"--out names the page to write; for a job's folder use --captions {out}")
    if options.duplicates:
        return _show_groups(options, out)
    if not options.shards:
        raise ConfigError("name the shards to show")
    if (options.flagged or options.sort) and not (options.captions or options.scores):
        raise ConfigError("--flagged and --sort need --captions or --scores")
    choice = Choice(options)
    samples = list(common.progress(choice.samples(), options, "samples"))
    if options.sort:
        samples.sort(key=lambda each: choice.rank_of(each["__url__"], each["__key__"]) or 0)
    cards = [card(each, choice.columns(each["__url__"], each["__key__"])) for each in samples]
    lacking = sorted(set(options.key) - {each["__key__"] for each in samples})
    lines = [*map(common.fault_line, choice.faults), *choice.unjoined.values()]
    lines += [f"there is no sample to show with the key {key!r}" for key in lacking]
    with atomic_file(out) as file:
        file.write(page(f"{len(cards)} samples", cards, lines, len(choice.folders)).encode())
    common.say(*lines, f"{len(cards)} samples in {out}")
    broken = any(fault.key is None for fault in choice.faults)
    is_short = lacking or not (cards or options.flagged)
    return common.FAULTS if choice.met_damage or broken or is_short else common.OK


def _show_groups(options: argparse.Namespace, out: Path) -> int:
    for name in ("captions", "scores", "key", "flagged", "random", "sort"):
        if getattr(options, name):
            raise ConfigError(f"--duplicates shows groups, and cannot be combined with --{name}")
    title, cards, lines = groups_page(options)
    with atomic_file(out) as file:
        file.write(page(title, cards, lines, 1).encode())
    common.say(*lines, title, f"{common.counted(len(cards), 'group')} in {out}")
    return common.FAULTS if lines else common.OK
