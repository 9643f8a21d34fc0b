"""Tell how far a job has come, how fast it goes, and what it has flagged.

examples:
  streamshards status captions/
  streamshards status s3://bucket/captions --json

It exits with 1 if a shard has failed or changed, or its output is damaged or missing.
"""

import argparse
import datetime
import time
from collections.abc import Iterator
from typing import Any

from ..jobs.folder.folder import Folder
from . import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help="the job's output folder")
    common.add_output(parser)


def run(options: argparse.Namespace) -> int:
    folder = Folder.existing(options.out)
    status = folder.status(common.progress(folder.names(), options, "shards"))
    common.report(options, status, _lines(status))
    return common.FAULTS if status["failed"] or status["unsound"] else common.OK


def _lines(status: dict[str, Any]) -> Iterator[str]:
    settings, failed, skipped = status["settings"], status["failed"], status["skipped"]
    if "model" in settings:
        revision = f" at {settings['revision']}" if settings.get("revision") else ""
        yield f"model      {settings['model']}{revision}"
    rows = "captions" if "field" in settings else "samples"
    yield f"done       {status['done']} of {status['shards']} shards, {status['captions']} {rows}"
    yield from (f"  {path} was changed after the job wrote it" for path in status["edited"])
    yield f"remaining  {status['remaining']} ({status['begun']} begun)"
    yield from (f"  {reason}" for reason in status["unsound"].values())
    yield f"failed     {len(failed)}"
    yield from (f"  {failure['shard']}: {failure['reason']}" for failure in failed.values())
    yield f"skipped    {sum(skipped.values())} samples"
    yield from (f"  {count} x {reason}" for reason, count in skipped.items())
    if removed := status["removed"]:
        yield f"removed    {sum(removed.values())} samples"
        yield from (f"  {count} x {stage}" for stage, count in removed.items())
    for field, flags in status["flags"].items():
        rates = (f"{flag} {each['rate']:.1%} ({each['count']})" for flag, each in flags.items())
        yield f"flagged    {field}: {', '.join(rates)}"
    if (speed := status["samples_a_second"]) is not None:
        left = "" if status["seconds_left"] is None else f", {_span(status['seconds_left'])} left"
        yield f"speed      {speed:.2f} samples a second{left}"
    yield from map(_rank_line, status["ranks"])


def _rank_line(note: dict[str, Any]) -> str:
    actor = "" if note["actor"] is None else f", actor {note['actor']}"
    last = note["last_result"]
    result = f"last result {_span(time.time() - last)} ago" if last else "no result yet"
    return (
        f"rank {note['rank']:<5} {note['state']} on {note['host']}{actor}: {note['samples']} "
        f"samples, {note['samples_a_second']:.2f} a second, {result}"
    )


def _span(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(max(0.0, seconds), 1e11))))
