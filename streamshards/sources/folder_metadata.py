"""A folder's `metadata.jsonl` or `.csv`, which has a row for each image, as on the Hub."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ..core.errors import BadData
from ..core.limits import DEFAULT_LIMITS
from ..core.members import fields_of, find_field
from .manifest.scanning import parse_row, scan

_NAME = re.compile(r"(?i)metadata\.(?:jsonl|csv|tsv)")
_FILE_COLUMNS = "file_name;filename;file name;file;image;image_path;path"


def is_metadata(path: str) -> bool:
    return _NAME.fullmatch(os.path.basename(path)) is not None


class FolderMetadata:
    """`problems` tells of each row and file that could not be used."""

    def __init__(self, paths: list[str]) -> None:
        self.problems: list[str] = []
        self.unreadable: list[str] = []  # the problems of whole files
        self.used: set[str] = set()
        self._rows: dict[str, list[tuple[str, dict[str, Any]]]] = defaultdict(list)
        for path in paths:
            try:
                self._read(path)
            except BadData as error:
                self.unreadable.append(f"{path}: {error}")
        self.problems += self.unreadable

    def record(self, paths: Iterable[str]) -> dict[str, Any]:
        """Of a sample's files. Where a file's rows differ, as with several captions, lists."""
        record: dict[str, Any] = {}
        for path in paths if self._rows else ():
            columns: dict[str, list[Any]] = defaultdict(list)
            for _, row in self._rows.get(_spelling(path), ()):
                for name, value in row.items():
                    columns[name] += [] if value in columns[name] else [value]
            record |= {name: each if len(each) > 1 else each[0] for name, each in columns.items()}
        return record

    def members(self, members: dict[str, Any], paths: Iterable[str]) -> dict[str, Any]:
        """The rows go into the sample's JSON, where a side file has the last word."""
        if not (record := self.record(paths)):
            return members
        field = next(iter(fields_of(members, ("json",))), "json")
        record |= parse_row(members.get(field, b"{}"), False, DEFAULT_LIMITS)
        return members | {field: json.dumps(record).encode()}

    def rows_beyond(self, paths: Iterable[str]) -> list[str]:
        """The places of the rows that are of none of these files."""
        known = set(map(_spelling, paths)) if self._rows else ()
        return [
            place for path, rows in self._rows.items() if path not in known for place, _ in rows
        ]

    def _read(self, path: str) -> None:
        for data, line, _, is_fault in list(scan(path, DEFAULT_LIMITS)):
            try:
                row = parse_row(data, is_fault, DEFAULT_LIMITS)
            except BadData as error:
                self.problems.append(f"{path}, line {line}: {error}")
                continue
            name = row.get(find_field(row, _FILE_COLUMNS) or "file_name")
            if not isinstance(name, str):
                self.problems.append(f"{path}, line {line}: the row has no file_name")
                continue
            target = os.path.join(os.path.dirname(path), name.strip().replace("\\", "/"))
            self._rows[_spelling(target)].append((f"{path}, line {line}: {name!r}", row))
            self.used.add(path)


def _spelling(path: str) -> str:
    """macOS stores accents apart from their letters, and extensions come in any case."""
    stem, extension = os.path.splitext(unicodedata.normalize("NFC", os.path.abspath(path)))
    return stem + extension.lower()
