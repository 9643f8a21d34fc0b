"""Score how well each caption, and the alt-text, fits its image.

examples:
  streamshards score data/ --captions captions/ --out scores/
  streamshards preview data/ --captions captions/ --scores scores/ --sort caption_score

Each sample gets NAME_score for each caption, and alt_score: the cosine of the model's features.
"""

import argparse

from ..distributed.torchrun import ending_together
from ..jobs.engine.summary import JobError
from ..jobs.score import SCORE_MODEL, score
from . import common, job_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job_arguments.add_input(parser)
    add = parser.add_argument
    add("--captions", metavar="DIR", help="a caption job's output; without it, only alt_score")
    add("--field", dest="fields", action="append", help="a caption to score (default: all)")
    add("--model", help=f"a model such as CLIP or SigLIP (default: {SCORE_MODEL})")
    add("--revision", help="a branch, tag or commit of the model")
    add("--device", help="(default: this rank's GPU, else the CPU)")
    add("--batch-size", type=common.positive, help="(default: 32)")
    job_arguments.add_rows(parser)


def run(options: argparse.Namespace) -> int:
    names = "captions", "fields", "model", "revision", "device", "batch_size"
    arguments = job_arguments.given(options, *names) | job_arguments.row_options(options)
    with ending_together():
        try:
            summary = score(common.spec_of(options), options.out, **arguments)
        except JobError as error:
            summary = error.summary
        line = job_arguments.summary_line(summary, "samples scored")
        return job_arguments.conclude(options, summary, [line])
