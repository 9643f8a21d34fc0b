"""Find the pictures that are copies of others, or of a test set's.

examples:
  streamshards dedup data/ --out dups/
  streamshards dedup data/ --out dups/ --against imagenet-val/
  streamshards preview data/ --duplicates dups/

It writes a side file for each shard, with duplicate_of and matches for each sample. It finds
copies that were resized or saved anew, and not crops or mirror images. The hashes are kept, so
new shards cost only their own, and another --distance costs none.
"""

import argparse

from ..distributed.torchrun import ending_together
from ..jobs.database import MEGABYTES
from ..jobs.dedup.api import DISTANCE, dedup
from ..jobs.engine.summary import JobError
from ..jobs.inputs import pipeline_of
from . import common, job_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job_arguments.add_input(parser, has_text=False)
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="a folder or URL for one file a shard")
    add(
        "--against",
        action="append",
        metavar="SHARDS",
        help="a test set: one folder of images, or shards, for which it may be repeated",
    )
    add("--distance", type=int, metavar="BITS", help=f"of 64 (default: {DISTANCE})")
    add("--memory", type=int, metavar="MB", help=f"for the grouping (default: {MEGABYTES})")
    job_arguments.add_run(parser, overwrite="hash changed shards anew, and forget absent ones")


def run(options: argparse.Namespace) -> int:
    data = pipeline_of(common.spec_of(options), job_arguments.input_options(options))
    arguments = job_arguments.given(options, "distance", "memory")
    arguments |= job_arguments.run_options(options)
    against = options.against and common.spec_of(argparse.Namespace(shards=options.against))
    with ending_together():
        try:
            summary = dedup(data, options.out, against=against, **arguments)
        except JobError as error:
            summary = error.summary
        lines = [job_arguments.summary_line(summary, "pictures hashed")]
        if counts := summary.counts:
            lines += [f"{counts['duplicates']} duplicates and {counts['matches']} matches in all"]
        return job_arguments.conclude(options, summary, lines)
