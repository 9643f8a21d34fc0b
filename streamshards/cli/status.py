"""Tell how far a caption job has come.

examples:
  streamshards status captions/
  streamshards status captions/ --json

It exits with 1 if a shard has failed.
"""

import argparse
from pathlib import Path

from ..jobs.caption.folder import Folder
from . import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", type=Path, help="the job's output folder")
    common.add_output(parser)


def run(options: argparse.Namespace) -> int:
    folder = Folder.existing(options.out)
    status = folder.status(common.progress(folder.names(), options, "shards"))
    failed, skipped = status["failed"], status["skipped"]
    lines = [
        f"model      {status['settings']['model']}",
        f"done       {status['done']} of {status['shards']} shards, {status['captions']} captions",
        f"remaining  {status['remaining']} ({status['begun']} begun)",
        f"failed     {len(failed)}",
        *(f"  {failure['shard']}: {failure['reason']}" for failure in failed.values()),
        f"skipped    {sum(skipped.values())} samples",
        *(f"  {count} x {reason}" for reason, count in skipped.items()),
    ]
    common.report(options, status, lines)
    return common.FAULTS if failed else common.OK
