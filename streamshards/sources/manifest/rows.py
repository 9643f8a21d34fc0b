"""The rows of a JSON or JSON Lines file, by number. Their index is kept on disk."""

import codecs
import contextlib
import hashlib
import io
import json
import os
import re
import struct
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO

from ...core.errors import BadData, ConfigError, describe
from ...core.limits import Limits
from ...io.compression import decompress
from ...io.connection import BLOCK
from ...io.streams import LocalStream
from ...io.text import DECODER, check_depth, decode_text, encoding_of, parse_json

_PLACE = struct.Struct("<QQQ")  # offset, size, line
_SPACE = re.compile(r"[\s\ufeff]*")


class Rows:
    def __init__(self, path: str, limits: Limits) -> None:
        self._limits = limits
        self._files = contextlib.ExitStack()
        weakref.finalize(self, self._files.close)
        self._index = self._temporary()
        digest = hashlib.sha256()
        self.count = 0
        try:
            self._data = self._plain(path)
            self._stamp = _stamp(self._data)
            start = self._data.read(BLOCK).removeprefix(codecs.BOM_UTF8)
            self._data.seek(0)
            for offset, row, line in (
                self._elements() if self._is_document(start) else self._lines()
            ):
                self._index.write(_PLACE.pack(offset, len(row), line))
                digest.update(row)
                self.count += 1
            self._index.flush()
        except (BadData, OSError, UnicodeError) as error:
            raise ConfigError(f"cannot read the manifest {path}: {describe(error)}") from None
        if not start:
            raise ConfigError(f"the manifest {path} is empty (0 bytes); for no rows, write []")
        self.digest = digest.hexdigest()[:16]

    def read(self, number: int) -> tuple[bytes, int]:
        """A row and its line."""
        place = os.pread(self._index.fileno(), _PLACE.size, number * _PLACE.size)
        offset, size, line = _PLACE.unpack(place)
        return os.pread(self._data.fileno(), size, offset), line

    def is_stale(self) -> bool:
        return _stamp(self._data) != self._stamp

    def _temporary(self) -> IO[bytes]:
        return self._files.enter_context(tempfile.TemporaryFile())

    def _plain(self, path: str) -> IO[bytes]:
        """The file itself if it is UTF-8 with line feeds, else a copy that is."""
        file: IO[bytes] = self._files.enter_context(open(path, "rb"))  # noqa: SIM115
        with contextlib.closing(LocalStream(path, 0)) as raw:
            if unpacked := decompress(raw.read(BLOCK), raw, self._limits):
                file = self._temporary()
                file.writelines(iter(lambda: unpacked.read(BLOCK), b""))
                file.seek(0)
        start = file.read(BLOCK)
        file.seek(0)
        encoding = encoding_of(start)
        if not encoding.startswith("utf-8") or (b"\r" in start and b"\n" not in start):
            text, file = io.TextIOWrapper(file, encoding), self._temporary()
            with text:
                file.writelines(part.encode() for part in iter(lambda: text.read(BLOCK), ""))
            file.seek(0)
        return file

    def _is_document(self, start: bytes) -> bool:
        """An array, or objects of several lines each. A bad first row does not make it one."""
        lines = start.strip().split(b"\n", 2)[:2]
        for line in lines:
            with contextlib.suppress(BadData):
                if isinstance(parse_json(line, self._limits), dict):
                    return lines[0].startswith(b"[")
        return lines[0].startswith(b"[") or (lines[0].startswith(b"{") and len(lines) > 1)

    def _lines(self) -> Iterator[tuple[int, bytes, int]]:
        offset, longest = 0, self._limits.member_bytes
        for line, row in enumerate(iter(lambda: self._data.readline(longest + 1), b""), 1):
            if len(row) > longest:
                raise BadData(self._limits.refusal("member_bytes", f"line {line} has more bytes"))
            if row.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\x1a"):
                yield offset, row, line
            offset += len(row)

    def _elements(self) -> Iterator[tuple[int, bytes, int]]:
        """The elements of arrays, or values one after another, copied to a file of their own."""
        text = decode_text(self._data.read())
        check_depth(text, self._limits)
        self._data = self._temporary()
        line, counted = 1, 0
        try:
            for start, end in _spans(text):
                line, counted = line + text.count("\n", counted, start), start
                row = text[start:end].encode("utf-8", "surrogatepass")
                yield self._data.tell(), row, line
                self._data.write(row)
        except json.JSONDecodeError as error:
            raise BadData(f"line {error.lineno}: the JSON is not valid ({error.msg})") from None
        self._data.flush()
        self._stamp = _stamp(self._data)


def _spans(text: str) -> Iterator[tuple[int, int]]:
    def after_space(at: int) -> int:
        match = _SPACE.match(text, at)
        return match.end() if match else at

    at, in_array = after_space(0), False
    while at < len(text) or in_array:
        if text[at : at + 1] == "[]"[in_array]:
            at, in_array = after_space(at + 1), not in_array
            continue
        end = DECODER.raw_decode(text, at)[1]
        yield at, end
        at = after_space(end)
        if in_array and text[at : at + 1] != "]":
            if text[at : at + 1] != ",":
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
            at = after_space(at + 1)


def _stamp(file: IO[bytes]) -> tuple[int, int]:
    details = os.fstat(file.fileno())
    return details.st_size, details.st_mtime_ns
