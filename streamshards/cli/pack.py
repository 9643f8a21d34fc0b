"""Pack a folder of images and their side files into shards.

examples:
  streamshards pack photos/ --out shards/
  streamshards pack photos/ --out shards/ --shard-samples 1000 --split last-dot

Files that share a name, such as cat.jpg and cat.txt, become one sample. Files that go with no
image are named and left out, unless --all. The rows of a metadata.jsonl or metadata.csv become
the samples' JSON, by their file_name.
"""

import argparse
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..api.writer import write
from ..core.errors import BadData, ConfigError
from ..core.limits import DEFAULT_LIMITS
from ..core.members import fields_of, image_fields
from ..io.listing import natural_order, walk
from ..io.text import refuse_lfs_pointer
from ..sources.folder_metadata import FolderMetadata, is_metadata
from ..sources.tar.names import is_last_dot, split_name
from . import common

_LABEL = re.compile(r"[a-z_]+\d*")  # as `caption` in 001.caption.txt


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
    paths = sorted(walk(options.folder))
    metadata = FolderMetadata(list(filter(is_metadata, paths)))
    paths = [path for path in paths if path not in metadata.used]
    groups, left_out = _group(paths, options.folder, is_last_dot(options.split))
    for key, files in list(groups.items()):
        images = image_fields(files)
        if len(images) > 1 and not options.all:
            raise ConfigError(
                f"{' and '.join(files[field] for field in images)} would be one sample; if the "
                "names hold dots pass --split last-dot, else rename one or pass --all"
            )
        if not images and not options.all:
            left_out += groups.pop(key).values()
        elif images:
            left_out += [files.pop(field) for field in _strangers(files, images, options.all)]
    if not groups:
        raise ConfigError(f"{options.folder} holds no image; --all packs other files")
    for files in groups.values():
        _check_files(files.values())

    def samples() -> Iterator[dict[str, Any]]:
        for key in common.progress(sorted(groups, key=natural_order), options, "samples"):
            yield {"__key__": key, **_members(groups[key], metadata)}

    written = write(
        samples(),
        options.out,
        shard_samples=options.shard_samples,
        shard_bytes=options.shard_bytes,
        split=options.split,
    )
    unused = metadata.rows_beyond(path for files in groups.values() for path in files.values())
    problems = metadata.problems + [f"{place} is not among the files packed" for place in unused]
    content = {
        "shards": written,
        "samples": len(groups),
        "left_out": sorted(left_out),
        "unused_metadata": problems,
    }
    lines = [f"left out: {each}" for each in (*sorted(left_out), *problems)]
    total = f"{common.counted(len(groups), 'sample')} in {common.counted(len(written), 'shard')}"
    common.report(options, content, [*lines, total])
    return common.OK


def _group(
    paths: list[str], folder: str, last_dot: bool
) -> tuple[dict[str, dict[str, str]], list[str]]:
    groups: dict[str, dict[str, str]] = {}
    left_out = []
    for path in paths:
        parts = split_name(os.path.relpath(path, folder), last_dot)
        if parts is None or parts[1].startswith("__"):
            left_out.append(path)
        elif (other := groups.setdefault(parts[0], {}).setdefault(parts[1], path)) != path:
            raise ConfigError(f"{other} and {path} differ only in the case of their extensions")
    return groups, left_out


def _strangers(files: dict[str, str], images: list[str], keep_labels: bool) -> list[str]:
    """The fields of files whose names agree with an image's only up to a dot."""
    stems = [image.split(".")[:-1] for image in images]

    def belongs(field: str) -> bool:
        middle = field.removesuffix(".gz").split(".")[:-1]
        if keep_labels and middle and all(map(_LABEL.fullmatch, _middle_of(files[field]))):
            return True
        return any(_differ_by_labels(middle, stem) for stem in stems)

    return [field for field in files if not belongs(field)]


def _differ_by_labels(one: list[str], other: list[str]) -> bool:
    """`a.txt` goes with `a.seg.png`, but `Mr.txt` not with `Mr. Fox.png`."""
    shorter, longer = sorted((one, other), key=len)
    return longer[: len(shorter)] == shorter and " " not in "".join(longer[len(shorter) :])


def _middle_of(path: str) -> list[str]:
    return os.path.basename(path).split(".")[1:-1]


def _check_files(paths: Iterable[str]) -> None:
    for path in paths:
        try:
            with open(path, "rb", buffering=0) as file:
                refuse_lfs_pointer(file.read(64))
                if (size := file.seek(0, os.SEEK_END)) > DEFAULT_LIMITS.member_bytes:
                    raise BadData(f"it has {size:,} bytes, which is too many for a member")
        except BadData as error:
            raise ConfigError(f"{path}: {error}") from None


def _members(files: dict[str, str], metadata: FolderMetadata) -> dict[str, bytes]:
    members = {field: Path(path).read_bytes() for field, path in files.items()}
    try:
        return metadata.members(members, files.values())
    except BadData as error:
        side_file = files[fields_of(files, ("json",))[0]]
        metadata.problems.append(f"the row that would go into {side_file}: {error}")
        return members
