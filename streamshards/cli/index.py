"""Count each shard's samples into a sizes.json, which gives loaders their len().

examples:
  streamshards index data/
  streamshards index 's3://bucket/{000..099}.tar' --out sizes.json

A broken shard gets no count, and the command exits with 1.
"""

import argparse
import contextlib
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..api.starters import list_data
from ..core.concurrency import CancelScope
from ..core.errors import BadData, ConfigError, Skip, broken_shard, describe
from ..core.limits import DEFAULT_LIMITS
from ..core.masking import mask
from ..core.urls import is_table_name, local_path, name_parts
from ..io.opening import Transport
from ..io.output.atomic import local_output, write_json
from ..io.tables import open_table
from ..sources.tar.counts import SIZES_FILE, read_object
from ..sources.tar.names import is_last_dot, split_name
from ..sources.tar.offsets import runs_of
from ..sources.tar.reader import TarReader
from . import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_shards(parser, pairs=False)
    parser.add_argument("--out", help="(default: sizes.json in the shards' common folder)")
    parser.add_argument(
        "--offsets", action="store_true", help="also note where each sample lies, for look-ups"
    )
    parser.add_argument("--workers", type=common.positive, default=8, help="(default: 8)")
    common.add_output(parser)


def run(options: argparse.Namespace) -> int:
    out = local_output(options.out) if options.out else None
    urls: list[str] = list(dict.fromkeys(list_data(common.spec_of(options))))
    names, folder = _names(urls)
    out = out or (folder / SIZES_FILE if folder else None)
    if not out:
        raise ConfigError("the shards are not local, so name the file with --out")
    transport, scope = Transport(options.retries, options.timeout), CancelScope()
    sizes = read_object(str(out), transport) if out.exists() else {}

    def count(url: str) -> int | Skip:
        scope.check()
        try:
            if is_table_name(url):
                with open_table(url, transport, scope) as table:
                    return int(table.metadata.num_rows)
            if options.offsets:
                return runs_of(url, is_last_dot(options.split), transport, DEFAULT_LIMITS, scope)[1]
            with contextlib.closing(transport.open(url, 0, scope)) as stream:
                members = TarReader(stream, DEFAULT_LIMITS)
                parts = (split_name(name, is_last_dot(options.split)) for name, *_ in members)
                return len({part[0] for part in parts if part})
        except (BadData, OSError) as error:
            return broken_shard(url, describe(error)).record()

    with ThreadPoolExecutor(options.workers) as pool:
        try:
            results = list(common.progress(pool.map(count, urls), options, "shards", len(urls)))
        finally:
            scope.cancel()
    faults = [result for result in results if isinstance(result, Skip)]
    counted = {name: result for name, result in zip(names, results) if isinstance(result, int)}
    for name in set(names).difference(counted):
        sizes.pop(name, None)
    if counted or out.exists():
        write_json(out, sizes | counted)
    total = sum(counted.values())
    content = {
        "out": str(out),
        "shards": len(counted),
        "samples": total,
        "faults": [fault._asdict() for fault in faults],
    }
    line = f"{common.counted(total, 'sample')} in {common.counted(len(counted), 'shard')}"
    line += f", written to {out}" if counted else ""
    common.report(options, content, [*map(common.fault_line, faults), line])
    return common.FAULTS if faults else common.OK


def _names(urls: list[str]) -> tuple[list[str], Path | None]:
    """Each shard's path below the common folder, and that folder if it is local."""
    paths = [os.path.abspath(path) for path in map(local_path, urls) if path is not None]
    local = len(paths) == len(urls)
    if not local:
        paths = ["/" + "/".join(name_parts(url)) + ".tar" for url in urls]
    folder = os.path.commonpath([os.path.dirname(path) for path in paths])
    names = [os.path.relpath(path, folder) for path in paths]
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise ConfigError(f"{times} shards are called {mask(name)}; index them apart")
    return names, Path(folder) if local else None
