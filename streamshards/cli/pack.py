"""Pack a folder of images and their side files into shards.

examples:
  streamshards pack photos/ --out shards/
  streamshards pack photos/ --out shards/ --shard-samples 1000 --split last-dot

Files that share a name, such as cat.jpg and cat.txt, become one sample. Files that go with no
image are named and left out, unless --all.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..api.writer import write
from ..core.errors import ConfigError
from ..core.members import IMAGE_FIELDS, fields_of
from ..io.listing import natural_order, walk
from ..sources.tar.names import is_last_dot, split_name
from . import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="gets the shards and sizes.json"
    )
    parser.add_argument(
        "--shard-samples", type=common.positive, default=10_000, help="(default: 10000)"
    )
    parser.add_argument(
        "--shard-bytes", type=common.positive, default=1 << 30, help="(default: 1 GiB)"
    )
    parser.add_argument("--all", action="store_true", help="pack samples with no image, or several")
    common.add_split(parser)
    common.add_output(parser)


def run(options: argparse.Namespace) -> int:
    groups, left_out = _group(options.folder, is_last_dot(options.split))
    for key, files in [] if options.all else list(groups.items()):
        images = fields_of(files, IMAGE_FIELDS)
        if len(images) > 1:
            raise ConfigError(
                f"{' and '.join(files[field] for field in images)} would be one sample; if the "
                "names hold dots pass --split last-dot, else rename one or pass --all"
            )
        if not images:
            left_out += groups.pop(key).values()
    if not groups:
        raise ConfigError(f"{options.folder} holds no image; --all packs other files")

    def samples() -> Iterator[dict[str, Any]]:
        for key in common.progress(sorted(groups, key=natural_order), options, "samples"):
            yield {
                "__key__": key,
                **{name: Path(path).read_bytes() for name, path in groups[key].items()},
            }

    written = write(
        samples(),
        options.out,
        shard_samples=options.shard_samples,
        shard_bytes=options.shard_bytes,
        split=options.split,
    )
    content = {"shards": written, "samples": len(groups), "left_out": sorted(left_out)}
    lines = [f"left out: {path}" for path in sorted(left_out)]
    common.report(options, content, [*lines, f"{len(groups)} samples in {len(written)} shards"])
    return common.OK


def _group(folder: str, last_dot: bool) -> tuple[dict[str, dict[str, str]], list[str]]:
    groups: dict[str, dict[str, str]] = {}
    left_out = []
    for path in walk(folder):
        parts = split_name(os.path.relpath(path, folder), last_dot)
        if parts is None or parts[1].startswith("__"):
            left_out.append(path)
        elif (other := groups.setdefault(parts[0], {}).setdefault(parts[1], path)) != path:
            raise ConfigError(f"{other} and {path} differ only in the case of their extensions")
    return groups, left_out
