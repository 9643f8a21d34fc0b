"""Turn one large table, keyed by URL, uid or hash, into side files that `join` reads.

examples:
  streamshards align data/ recaptions/ --on url --out recaptioned/
  streamshards align data/ 'table/*.parquet' --on sha256 --column hash --keep text --out new/

The table is Parquet, CSV, TSV or JSON Lines. What does not fit in memory goes to TMPDIR.
"""

import argparse
import logging

from ..io.opening import Transport
from ..io.output.locations import location_of
from ..jobs.align.api import align
from ..jobs.align.keyed_table import KeyedTable
from . import common

_SHOWN_FAULTS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_shards(parser)
    add = parser.add_argument
    add("table", metavar="TABLE", help="a file, a folder or a glob, local or remote")
    add("--on", required=True, metavar="FIELD", help="a member, a key of the JSON, or __key__")
    add("--column", metavar="NAME", help="the table's column for it (default: the same name)")
    add("--keep", action="append", default=[], metavar="NAME", help="a column (default: all)")
    add("--out", required=True, metavar="DIR", help="a folder or URL for one file a shard")
    add("--overwrite", action="store_true", help="replace the files that are there")
    add("--memory", type=common.positive, default=800, metavar="MB", help="(default: 800)")
    common.add_output(parser)


def run(options: argparse.Namespace) -> int:
    logging.getLogger("streamshards").setLevel(logging.ERROR)  # the report has the faults
    pipeline, out = common.open_shards(options), location_of(options.out)
    column = options.column or ("__key__;key" if options.on == "__key__" else options.on)
    table = KeyedTable(
        options.table, column, options.keep, Transport(options.retries, options.timeout)
    )
    result = align(
        pipeline,
        table,
        options.on,
        out,
        overwrite=options.overwrite,
        megabytes=options.memory,
        shown=lambda things, unit: common.progress(things, options, unit),
    )
    line = (
        f"{result.matched} samples matched, {result.unmatched} unmatched, {result.ambiguous} "
        f"ambiguous, {len(result.faults)} faults; {result.table_rows} rows read, "
        f"{result.shards} files written to {out}"
    )
    content = vars(result) | {"faults": [fault._asdict() for fault in result.faults]}
    common.report(options, content, [*map(common.fault_line, result.faults[:_SHOWN_FAULTS]), line])
    return common.FAULTS if result.faults else common.OK
