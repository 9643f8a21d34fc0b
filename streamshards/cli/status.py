"""Tell how far a caption job has come.

examples:
  streamshards status captions/
  streamshards status captions/ --json

It exits with 1 if a shard has failed or changed, or its caption file is damaged or missing.
"""

import argparse

from ..io.atomic import local_output
from ..jobs.caption.folder import Folder
from . import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help="the job's output folder")
    common.add_output(parser)


def run(options: argparse.Namespace) -> int:
    folder = Folder.existing(local_output(options.out))
    status = folder.status(common.progress(folder.names(), options, "shards"))
    failed, skipped = status["failed"], status["skipped"]
    lines = [
        f"model      {status['settings']['model']}",
        f"done       {status['done']} of {status['shards']} shards, {status['captions']} captions",
        *(f"  {path} was changed after the job wrote it" for path in status["edited"]),
        f"remaining  {status['remaining']} ({status['begun']} begun)",
        *(f"  {reason}" for reason in status["unsound"].values()),
        f"failed     {len(failed)}",
        *(f"  {failure['shard']}: {failure['reason']}" for failure in failed.values()),
        f"skipped    {sum(skipped.values())} samples",
        *(f"  {count} x {reason}" for reason, count in skipped.items()),
    ]
    common.report(options, status, lines)
    return common.FAULTS if failed or status["unsound"] else common.OK
