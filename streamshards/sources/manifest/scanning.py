"""One pass over a manifest, in any of its forms, which gives each row as JSON."""

import codecs
import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from ...core.errors import BadData
from ...core.limits import Limits
from ...io.compression import decompress
from ...io.remote.connection import BLOCK
from ...io.scratch import discard, scratch_faults, scratch_file
from ...io.streams import LocalStream
from ...io.text import (
    check_depth,
    decode_text,
    encoding_of,
    parse_json,
    read_whole,
    refuse_lfs_pointer,
    refuse_repeated_keys,
)
from .csv_rows import table_rows
from .json_rows import elements, rows_within

_NAMED_JSON = re.compile(r"(?i)\.(?:nd)?json(?:l|lines)?(?:\.\w+)?$")
_NAMED_LINES = re.compile(r"(?i)\.(?:ndjson|jsonl|jsonlines)(?:\.\w+)?$")
_OTHER_FORMATS = {b"ARROW1": "Arrow", b"PK\3\4": "a workbook or a zip file"}
_LINES_TO_JUDGE = 20


class ScannedRow(NamedTuple):
    """`offset` is None unless the file has `data` there. If `is_fault`, that is a reason."""

    data: bytes
    line: int
    offset: int | None = None
    is_fault: bool = False


def scan(path: str, limits: Limits) -> Iterator[ScannedRow]:
    """Raises BadData for a fault that is not one row's."""
    with contextlib.ExitStack() as files:
        original = files.enter_context(open(path, "rb"))
        try:
            file = _as_plain_text(original, path, limits, files)
            yield from _rows_of(file, file is original, path, limits)
        except UnicodeDecodeError as error:
            found = error.object[max(0, error.start - 20) : error.end + 20]
            raise BadData(
                f"it is not {error.encoding.upper()} at {found!r}; save it as UTF-8"
            ) from None


def parse_row(data: bytes, is_fault: bool, limits: Limits) -> dict[str, Any]:
    if is_fault:
        raise BadData(data.decode())
    row = parse_json(data, limits)
    if not isinstance(row, dict):
        raise BadData(f"a row must be a JSON object, not {type(row).__name__}")
    return row


def _as_plain_text(
    file: IO[bytes], path: str, limits: Limits, files: contextlib.ExitStack
) -> IO[bytes]:
    """The file itself if it is UTF-8 with line feeds, else a copy that is."""

    def copy(blocks: Iterable[bytes]) -> IO[bytes]:
        files.callback(discard, target := scratch_file(path))
        for block in blocks:
            with scratch_faults(path):
                target.write(block)
                target.flush()
        target.seek(0)
        return target

    with contextlib.closing(LocalStream(path, 0)) as raw:
        if unpacked := decompress(raw.read(BLOCK), raw, limits):
            file = copy(iter(lambda: unpacked.read(BLOCK), b""))
    start = file.read(BLOCK)
    file.seek(0)
    encoding = encoding_of(start)
    if not encoding.startswith("utf-8") or (b"\r" in start and b"\n" not in start):
        with io.TextIOWrapper(file, encoding) as text:
            return copy(part.encode() for part in iter(lambda: text.read(BLOCK), ""))
    return file


def _rows_of(file: IO[bytes], in_place: bool, path: str, limits: Limits) -> Iterator[ScannedRow]:
    start = file.read(BLOCK).removeprefix(codecs.BOM_UTF8)
    file.seek(0)
    _refuse_others(start)
    lines = start.strip().split(b"\n", _LINES_TO_JUDGE)[:_LINES_TO_JUDGE]
    objects = (_is_object(line, limits) for line in lines)
    if not start.lstrip().startswith((b"{", b"[")) and not _NAMED_JSON.search(path):
        if not any(objects):
            with io.TextIOWrapper(file, "utf-8-sig") as text:
                yield from itertools.starmap(_encoded, table_rows(text, path, limits))
            return
        rows = _lines(file, in_place, limits)
    # An array, or objects of several lines each. A bad first row does not make it one.
    elif lines[0].startswith(b"[") or (
        lines[0].startswith(b"{") and len(lines) > 1 and not any(itertools.islice(objects, 2))
    ):
        rows = _document(file, limits)
    else:
        rows = _lines(file, in_place, limits)
    first = list(itertools.islice(rows, 2))
    is_one_line = len(lines) == 1 and _NAMED_LINES.search(path)
    alone = len(first) == 1 and lines[0].startswith(b"{") and not is_one_line
    if alone and _is_object(first[0].data, limits):
        within = rows_within(parse_json(first[0].data, limits), path)
        if within is not None:
            refuse_repeated_keys(first[0].data)
            first = [_encoded(row, first[0].line) for row in within]
    yield from first
    yield from rows


def _refuse_others(start: bytes) -> None:
    if not start:
        raise BadData("it is empty (0 bytes); for no rows, write []")
    refuse_lfs_pointer(start)
    if start.startswith(b"PAR1") and b"\0" in start:
        raise BadData("it is Parquet; read it with ss.parquet")
    for magic, name in _OTHER_FORMATS.items():
        if start.startswith(magic) and b"\0" in start:
            raise BadData(f"it is {name}; save it as CSV or JSON Lines")
    if b"\0" in start[:4]:
        raise BadData("it is binary, or UTF-16 with no byte-order mark; save it as UTF-8")


def _is_object(line: bytes, limits: Limits) -> bool:
    try:
        return isinstance(parse_json(line, limits), dict)
    except BadData:
        return False


def _encoded(row: Any, line: int) -> ScannedRow:
    if isinstance(row, BadData):
        return ScannedRow(str(row).encode(), line, is_fault=True)
    return ScannedRow(json.dumps(row).encode(), line)


def _lines(file: IO[bytes], in_place: bool, limits: Limits) -> Iterator[ScannedRow]:
    offset, longest = 0, limits.member_bytes
    for line, row in enumerate(iter(lambda: file.readline(longest + 1), b""), 1):
        if len(row) > longest:
            raise BadData(limits.refusal("member_bytes", f"line {line} has more bytes"))
        if row.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\x1a"):
            yield ScannedRow(row, line, offset if in_place else None)
        offset += len(row)


def _document(file: IO[bytes], limits: Limits) -> Iterator[ScannedRow]:
    text = decode_text(read_whole(file, limits, "member_bytes"))
    check_depth(text, limits)
    for row, line in elements(text):
        yield ScannedRow(row.encode("utf-8", "surrogatepass"), line)
