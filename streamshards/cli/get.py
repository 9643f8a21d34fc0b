"""Fetch one sample by its key.

examples:
  streamshards get data/ 000123456
  streamshards get 's3://bucket/{000..099}.tar' 000123456 --field jpg > picture.jpg
  streamshards get data/ 000123456 --out found/

The first use reads each shard's headers. After that a sample takes one ranged read.
"""

import argparse
import contextlib
import json
import sys
from pathlib import Path, PurePosixPath
from typing import Any

from ..api.lookup import lookup
from ..api.starters import list_data, shards_or_tables
from ..core.errors import BadData, ConfigError, StreamShardsError
from ..core.masking import mask
from ..core.members import find_field, missing, with_lists_spread
from ..core.urls import is_table_name
from ..io.output.atomic import atomic_file, local_output
from ..io.output.file_names import file_name
from ..io.text import decode_text
from . import common

_SHOWN = 2000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_shards(parser, pairs=False)
    parser.add_argument("key", metavar="KEY")
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--field", help="write this member's bytes to standard output")
    target.add_argument("--out", metavar="DIR", help="write each member to a file in this folder")
    common.add_output(parser)


def run(options: argparse.Namespace) -> int:
    sample = with_lists_spread(_find(options))
    members = {name: _bytes_of(value) for name, value in sample.items() if name[:2] != "__"}
    if options.field:
        if (field := find_field(members, options.field)) is None:
            raise ConfigError(str(missing(f"field {options.field!r}", members)))
        if sys.stdout.isatty():
            common.say(_text_of(members[field]) or "(binary; redirect the output to a file)")
        else:
            sys.stdout.buffer.write(members[field])
        return common.OK
    if options.out:
        _write(members, options.key, local_output(options.out))
    fields = {name: {"bytes": len(data), "text": _text_of(data)} for name, data in members.items()}
    lines = [
        f"  {name}: {each['bytes']:,} bytes  {str(each['text'] or '')[:_SHOWN]}".rstrip()
        for name, each in fields.items()
    ]
    shard = mask(sample["__url__"])
    content = {"key": options.key, "shard": shard, "fields": fields}
    common.report(options, content, [f"{options.key} in {shard}", *lines])
    return common.OK


def _write(members: dict[str, bytes], key: str, folder: Path) -> None:
    """Under the key's last part, unless another sample's files are there."""
    for stem in (PurePosixPath(key).name, key):
        files = {folder / file_name(f"{stem}.{field}"): data for field, data in members.items()}
        if all(not path.is_file() or path.read_bytes() == data for path, data in files.items()):
            break
    for path, data in files.items():
        with atomic_file(path) as file:
            file.write(data)


def _find(options: argparse.Namespace) -> dict[str, Any]:
    urls, reading = list_data(common.spec_of(options)), common.shard_options(options)
    if is_table_name(urls[0]):  # a table has no offsets, and is searched
        rows = shards_or_tables(urls, **reading).filter(lambda row: row["__key__"] == options.key)
        with rows.loader(rank=0, world_size=1, workers=0) as loader:
            found = list(loader)
        if not found:
            raise StreamShardsError(f"no row has the key {options.key!r}")
        if len(found) > 1:
            raise ConfigError(f"{len(found)} rows have the key {options.key!r}; name one file")
        return dict(found[0])
    try:
        return lookup(urls, **reading)[options.key]
    except KeyError as error:
        raise StreamShardsError(error.args[0]) from None


def _bytes_of(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    return (value if isinstance(value, str) else json.dumps(value, default=str)).encode()


def _text_of(data: bytes) -> str | None:
    with contextlib.suppress(BadData):
        return decode_text(data)
    return None
