"""Read and decode everything, and name each fault.

examples:
  streamshards verify data/
  streamshards verify 's3://bucket/{000..099}.tar' --no-text --json

It exits with 1 if there is a fault.
"""

import argparse

from ..api.starters import list_data, shards_to_check
from ..core.errors import Skip
from . import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_shards(parser)
    parser.add_argument("--no-image", action="store_true", help="samples need no image")
    parser.add_argument("--no-text", action="store_true", help="samples need no alt-text")
    parser.add_argument("--workers", type=common.positive, help="(default: all cores)")
    common.add_output(parser)


def run(options: argparse.Namespace) -> int:
    urls = list_data(common.spec_of(options))
    pipeline = shards_to_check(urls, **common.shard_options(options))
    if not options.no_image:
        pipeline = pipeline.decode_image(16, crop="fit")
    if not options.no_text:
        pipeline = pipeline.alt_text()
    good = 0
    faults: list[Skip] = []
    with common.lenient_loader(pipeline.keep(), options.workers) as loader:
        for shard, samples in common.progress(loader.by_shard(), options, "shards", len(urls)):
            good += sum(1 for _ in samples)
            faults += shard.skipped
            if not options.json:
                common.say(*map(common.fault_line, shard.skipped))
    broken = sum(fault.key is None for fault in faults)
    content = {
        "shards": len(urls),
        "samples": good,
        "faults": [fault._asdict() for fault in faults],
    }
    line = (
        f"{common.counted(len(urls), 'shard')}, {broken} broken; "
        f"{common.counted(good, 'good sample')}, {len(faults) - broken} bad"
    )
    common.report(options, content, [line])
    return common.FAULTS if faults else common.OK
