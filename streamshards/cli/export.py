"""Write a copy: new tars with the captions inside, one table of the text, or loose images.

examples:
  streamshards export data/ --join captions/ --text caption --out new/
  streamshards export data/ --join captions/ --join scores/ --format csv --out table/
  streamshards export data/ --subset best.txt --format imagefolder --out tuning/
  streamshards export data/ --through recipes:curated --out new/
  streamshards export data/ --shuffle --shard-samples 10000 --out shuffled/

Run it again after a kill, or on many ranks: each shard is written once.
"""

import argparse
import pkgutil
import sys

from ..api.pipeline import Pipeline
from ..core.errors import ConfigError, describe
from ..distributed.torchrun import ending_together
from ..jobs.engine.summary import JobError
from ..jobs.export.api import export
from ..jobs.export.sink import FORMATS
from ..jobs.inputs import pipeline_of
from . import common, job_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job_arguments.add_input(parser)
    add = parser.add_argument_group("what to write").add_argument
    add("--out", required=True, metavar="DIR", help="a folder or URL")
    add("--format", choices=FORMATS, default="tar", help="(default: tar)")
    add("--text", metavar="FIELD", help="the field that becomes the caption")
    add("--field", action="append", default=[], help="a column of the table; may be repeated")
    add("--shuffle", action="store_true", help="all samples, in an order that --seed decides")
    add("--shard-samples", type=common.positive, metavar="N", help="in each tar but the last")
    add = parser.add_argument_group("which samples, in this order").add_argument
    add("--subset", metavar="FILE", help="keep only these ids")
    add("--subset-field", default="__key__", metavar="FIELD", help="(default: __key__)")
    add("--exclude", action="store_true", help="leave those ids out instead")
    add("--join", action="append", default=[], metavar="DIR", help="side files; may be repeated")
    add("--missing", choices=("drop", "none", "error"), default="drop", help="(default: drop)")
    add("--through", metavar="MODULE:FUNCTION", help="takes the pipeline and returns another")
    parser.add_argument("--seed", type=int, help="(default: 0)")
    job_arguments.add_run(parser, overwrite="write all shards again")


def run(options: argparse.Namespace) -> int:
    pipeline = pipeline_of(common.spec_of(options), job_arguments.input_options(options))
    if options.exclude and not options.subset:
        raise ConfigError("--exclude needs --subset, which names the ids")
    if options.subset:
        field = options.subset_field
        pipeline = pipeline.subset(options.subset, field=field, exclude=options.exclude)
    for folder in options.join:
        pipeline = pipeline.join(folder, missing=options.missing)
    if options.alt_field:
        pipeline = pipeline.alt_text(field=options.alt_field)
    if options.through:
        pipeline = _through(options.through, pipeline)
    arguments = job_arguments.given(options, "text", "shuffle", "shard_samples")
    arguments |= job_arguments.run_options(options)
    with ending_together():
        try:
            summary = export(pipeline, options.out, fields=options.field, **arguments)
        except JobError as error:
            summary = error.summary
        reasons = [f"  such as: {reason}" for reason, _ in summary.counts.most_common(3)]
        line = job_arguments.summary_line(
            summary, "samples read" if summary.remaining else "samples written"
        )
        return job_arguments.conclude(options, summary, [line, *reasons])


def _through(name: str, pipeline: Pipeline) -> Pipeline:
    sys.path.append("")  # a console script does not look in the working folder by itself
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"cannot find {name}: {describe(error)}") from None
    if not callable(function) or not isinstance(result := function(pipeline), Pipeline):
        raise ConfigError(f"{name} must be a function that takes a pipeline and returns one")
    return result
