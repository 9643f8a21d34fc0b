"""The ids that `subset` is given, as a table that is searched and never loaded."""

import itertools
import os
import re
import shutil
import struct
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ...core.errors import BadData, ConfigError, describe
from ...core.limits import Limits
from ...core.masking import mask, shortened
from ...core.members import find_field
from ...core.url_identity import url_identity
from ...core.urls import as_path, is_shard_name, is_table_name, local_path, name_parts
from ...io.opening import Transport
from ...io.remote.read_ahead import PIECE
from ...io.seekable import SeekableFile
from ...io.sorted_pairs import (
    PAIR,
    SortedPairs,
    blocks_of,
    cached_file,
    hash_of,
    is_sorted,
    mapped,
    write_sorted,
)
from ...io.tables import batches_of, check_columns, open_table, values_of
from ...io.text import encoding_of, lines_of, refuse_lfs_pointer
from ...sources.job_shards import without_piece
from ...sources.manifest.csv_rows import table_rows

# Hashes and UUIDs are the same in either letter case. Here as a text, since `align` uses it too.
HEX_ID = "[0-9a-fA-F]{32,}|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_HEX_ID, _UID = re.compile(HEX_ID), re.compile("[0-9a-fA-F]{32}")
_SPOILED_NUMBER = re.compile(r"\d[.,]\d+E\+\d+")
_AT_ONCE, _LONGEST_EXAMPLE = 1 << 16, 200
# A line with separators may be one id, such as a URL, or several. It is taken whole, and its parts
# are stored after this mark, which also stands alone in a table that has any.
_PART = "\0"
# Stands between the shard and the key of a pair, and alone in a table that has any.
_IN_SHARD = "\1"
_SEPARATOR, _DIGIT = re.compile("[,;|]"), re.compile("[0-9]")
_QUOTED = re.compile('"(?:[^"]|"")*+"')


def plain_id(text: str, is_number: bool = False) -> str:
    """Where the other side has numbers, `007` is 7."""
    if is_number:
        return text.lstrip("0") or "0" if text.isdecimal() else text
    return text.lower() if _HEX_ID.fullmatch(text) else text


def id_in_bytes(data: bytes) -> str:
    """Bytes that are no text are a hash."""
    return data.decode() if data.isascii() and data.decode().isprintable() else data.hex()


def _forms(text: str) -> set[str]:
    """Spreadsheets drop the zeros of 007, and macOS stores accents apart from their letters."""
    forms = {plain_id(text), plain_id(text, is_number=True)}
    if not text.isascii():
        forms |= {unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)}
    return forms


class IdTable:
    """`example` is its first id, or None if it is empty."""

    name = "the list of ids"

    def __init__(self, pairs: Any, example: str | int | None, holds_uids: bool = False) -> None:
        self._pairs, self._holds_uids = SortedPairs(pairs), holds_uids
        if isinstance(example, str):
            example = shortened(example.replace(_IN_SHARD, ", "), _LONGEST_EXAMPLE)
        self.example = example
        self._has_parts, self.has_pairs = self._holds(_PART), self._holds(_IN_SHARD)

    def digest(self) -> str:
        return self._pairs.digest()

    def shards_among(self, names: Iterable[str]) -> list[str]:
        """Those of a shard's names that any pair has."""
        return [x for name in names for x in _forms(name) if self._holds(x + _IN_SHARD)]

    def has_pair(self, shards: Iterable[str], text: str) -> bool:
        return any(self._holds(shard + _IN_SHARD + x) for shard in shards for x in _forms(text))

    def __contains__(self, text: str) -> bool:
        if not self._holds_uids:
            if any(map(self._holds, forms := _forms(text))):
                return True
            if self._has_parts and text and any(self._holds(_PART + form) for form in forms):
                raise ConfigError(
                    f"{self.name} has {shortened(text, _LONGEST_EXAMPLE)!r} on a line with "
                    "more, between commas or the like. Write one id to a line, or name the columns "
                    "in a header. If that whole line is one id, put it in double quotes"
                )
            return False
        digits = text.replace("-", "")
        return bool(_UID.fullmatch(digits)) and divmod(int(digits, 16), 1 << 64) in self._pairs

    def _holds(self, form: str) -> bool:
        return struct.unpack("<QQ", hash_of(form)) in self._pairs


def table_of_collection(ids: Any) -> IdTable:
    if isinstance(ids, np.ndarray) and _are_uids(ids):
        pairs = ids.astype(PAIR)
        return IdTable(np.sort(pairs), _first_uid(pairs), holds_uids=True)
    values = list(_checked(_values_in(ids) if isinstance(ids, np.ndarray) else ids))
    pairs = np.concatenate([np.empty(0, PAIR), *_hashed(values)])
    return IdTable(pairs[np.lexsort((pairs["f1"], pairs["f0"]))], next(iter(values), None))


def table_of_file(url: str, field: str, limits: Limits) -> IdTable:
    try:
        with SeekableFile(url, Transport()) as file:
            version = ascii(file.head())
            if (path := local_path(url)) is None:
                copy = cached_file(
                    "ids",
                    url_identity(url),
                    version,
                    lambda out: shutil.copyfileobj(file, out, PIECE),
                )
                path = str(copy)
        name = url.partition("?")[0].lower()
        table = _table_in(os.path.realpath(path), name, field, version, limits)
    except (BadData, OSError, ValueError) as error:
        raise ConfigError(mask(f"cannot read the ids in {url}: {describe(error)}")) from None
    table.name = mask(url)
    return table


def _table_in(path: str, name: str, field: str, version: str, limits: Limits) -> IdTable:
    with open(path, "rb") as file:
        refuse_lfs_pointer(start := file.read(64))
    if not start and (name.endswith(".npy") or is_table_name(name)):
        raise BadData("it is empty (0 bytes), which no file of its format is")
    if name.endswith(".npy") or start.startswith(b"\x93NUMPY"):
        array = np.load(path, mmap_mode="r")
        if _are_uids(array):
            return IdTable(_sorted_uids(array, path, version), _first_uid(array), holds_uids=True)
        values = _values_in(array)
    elif is_table_name(name) or start.startswith(b"PAR1"):
        values = _column_of_parquet(path, field)
    else:
        values = _in_text(path, encoding_of(start), field, limits)
    values = _checked(values)
    first = list(itertools.islice(values, 1))
    blocks = _hashed(itertools.chain(first, values))
    version += " with parts"  # a table that 0.2.0 made has none
    table = cached_file("ids", f"{path} {field}", version, lambda out: write_sorted(blocks, out))
    return IdTable(mapped(table), next(iter(first), None))


def _sorted_uids(array: Any, path: str, version: str) -> Any:
    """A large file that is sorted already gets an empty copy, so that it is checked once."""
    usable = [array.dtype[n] for n in (0, 1)] == [PAIR[0]] * 2 and array.itemsize == PAIR.itemsize

    def write(out: Any) -> None:
        if not (usable and is_sorted(array)):
            write_sorted(blocks_of(array), out)

    if usable and array.nbytes < 1 << 30 and is_sorted(array):
        return array
    copy = mapped(cached_file("ids", path, version, write))
    return copy if len(copy) or not usable else array


def _are_uids(array: Any) -> bool:
    kinds = [array.dtype[name].str[1:] for name in array.dtype.names or ()]
    return bool(array.ndim == 1 and kinds == ["u8", "u8"])


def _first_uid(pairs: Any) -> str | None:
    return "{:016x}{:016x}".format(*pairs[0].tolist()) if len(pairs) else None


def _values_in(array: Any) -> Iterator[Any]:
    if not array.size:  # of any type: NumPy makes floats of an empty list
        return iter(())
    is_pairs = array.shape[1:] == (2,) and array.dtype.kind in "SUO"
    if not is_pairs and (array.ndim != 1 or array.dtype.kind not in "iuSUO"):
        kinds = "a list of texts, whole numbers, (shard, key) pairs or u8,u8 pairs"
        raise BadData(f"the ids must be {kinds}, not {array.dtype} of shape {array.shape}")
    return (value for block in blocks_of(array) for value in block.tolist())


def _column_of_parquet(path: str, field: str) -> Iterator[Any]:
    with open_table(as_path(path), Transport()) as table:
        if not table.metadata.num_rows:
            return
        for batch in batches_of(table, [_column(table.schema_arrow.names, field)], _AT_ONCE):
            yield from (value for value in values_of(batch.column(0)) if value is not None)


def _column(names: list[str], field: str) -> str:
    found = find_field(dict.fromkeys(names), "__key__;key" if field == "__key__" else field)
    check_columns([found := found or (names[0] if len(names) == 1 else field)], names)
    if field == "__key__" and "shard" in map(str.lower, names):
        warnings.warn(
            "subset() reads only the keys of this file, and matches them in every shard. For its "
            "`shard` column to count, pass pairs, or a pyarrow table of `shard` and `key`",
            stacklevel=1,
        )
    return found


def _in_text(path: str, encoding: str, field: str, limits: Limits) -> Iterator[str]:
    """A table if one of its first lines names the field among others. Else an id to a line."""
    names = {"__key__", "key"} if field == "__key__" else {field.lower()}
    with open(path, encoding=encoding, newline="") as file:
        head = [_cells(line) for line in itertools.islice(lines_of(file, limits), 20)]
        if any(len(cells) > 1 and names & set(map(str.lower, cells)) for cells in head):
            column = None
            for row, line in table_rows(file, path, limits):
                if isinstance(row, BadData):
                    raise BadData(f"line {line}: {row}")
                column = column if column in row else _column(list(row), field)
                yield _unspoiled(row[column or ""], line)
            return
        file.seek(0)
        is_table = not path.lower().endswith(".txt") and all(len(each) != 1 for each in head)
        for line, text in enumerate(lines_of(file, limits), 1):
            whole = text.partition(" # ")[0].strip(" \t\r\n\x1a\ufeff\xa0")
            text = whole.strip(" \t,;")
            if "\0" in text:
                raise BadData("it is binary, or UTF-16 with no byte-order mark")
            if "\t" in text or (text and is_table):
                raise BadData(f"line {line} has several columns, and none is named {field!r}")
            if is_quoted := bool(_QUOTED.fullmatch(text)):
                text = text[1:-1].replace('""', '"')
            if text not in ("", "[]") and not text.startswith("#") and text.lower() not in names:
                yield _unspoiled(text, line)
                yield from [whole] if whole != text and "/" in text else ()  # a URL may end so
                yield from () if is_quoted else (_PART + part for part in _parts_of(text))


def _parts_of(line: str) -> list[str]:
    """Nothing for what can only be one id. Spaces part numbers, and not the words of a name."""
    parts = _SEPARATOR.split(line)
    if len(parts) == 1 and line[0] + line[-1] != "[]":
        parts = line.split()
        if len(parts) == 1 or not all(map(_DIGIT.search, parts)):
            return []
    return ["", *(plain_id(part.strip(" []{}()'\"")) for part in parts)]


def _cells(line: str) -> list[str]:
    """An empty first one counts, since pandas writes its index there."""
    line = line.rstrip(" \t\r\n;,|")
    return [cell.strip(' "') for cell in re.split("[\t;,|]", line)] if line else []


def _unspoiled(text: str, line: int) -> str:
    if _SPOILED_NUMBER.fullmatch(text):
        raise BadData(f"line {line}: a spreadsheet has rounded the id to {text}; save ids as text")
    return text[1:] if text[:2] in ("'=", "'+", "'-", "'@") else text  # as CSV exports guard it


def _checked(values: Iterable[Any]) -> Iterator[str | int]:
    shards: set[str] = set()
    for value in values:
        if isinstance(value, BadData):
            raise value
        if isinstance(value, dict) and value.keys() == {"shard", "key"}:
            value = value["shard"], value["key"]
        if isinstance(value, tuple | list | np.ndarray) and len(value) == 2:
            shard, key = _shard_and_key(value)
            yield shard + _IN_SHARD + key
            if shard not in shards:
                yield from (shard + _IN_SHARD, _IN_SHARD)[: 1 if shards else 2]
                shards.add(shard)
            continue
        if isinstance(value, bytes):
            value = id_in_bytes(value)
        if isinstance(value, int | np.integer):
            yield int(value)
        elif not isinstance(value, str):
            kinds = "a text, a whole number or a (shard, key) pair"
            raise BadData(f"each id must be {kinds}, not {value!r:.60}")
        elif value := value.strip():
            yield value


def _shard_and_key(pair: Any) -> tuple[str, str]:
    """The pieces of a manifest or of a folder share their keys, so any stands for the whole."""
    if len(parts := list(map(str, _checked(pair)))) != 2:
        raise BadData(f"a pair must be a shard's name and a key, not {pair!r:.60}")
    shard, key = parts
    is_url = is_shard_name(shard) or is_table_name(shard)
    shard = "/".join(name_parts(shard)) if is_url else without_piece(shard)
    return plain_id(shard), plain_id(key)


def _hashed(values: Iterable[str | int]) -> Iterator[Any]:
    entries = (hash_of(plain_id(str(value))) for value in values)
    while block := b"".join(itertools.islice(entries, _AT_ONCE)):
        yield np.frombuffer(block, PAIR)
