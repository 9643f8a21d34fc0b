"""The rows of JSON text: an array, values one after another, or one object that holds them all."""

import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from ...core.errors import BadData
from ...core.masking import printable
from ...core.members import is_media_name
from ...io.text import DECODER

_SPACE = re.compile(r"[\s\ufeff]*")
_MOST_COLUMNS = 100


def elements(text: str) -> Iterator[tuple[str, int]]:
    """The text of each, and its line."""
    line, counted = 1, 0
    try:
        for start, end in _spans(text):
            line, counted = line + text.count("\n", counted, start), start
            yield text[start:end], line
    except json.JSONDecodeError as error:
        raise BadData(f"line {error.lineno}: the JSON is not valid ({error.msg})") from None


def rows_within(whole: dict[str, Any], path: str) -> list[Any] | None:
    """For a file that is a single object. None if that is itself a row."""
    values = list(whole.values())
    kinds = set(map(type, values))
    if kinds == {dict} and _is_indexed_alike(values):  # as pandas writes by default
        return [dict(zip(whole, cells)) for cells in zip(*(each.values() for each in values))]
    if kinds == {list} and set(whole) - {"index"} == {"columns", "data"}:  # pandas' "split"
        return [dict(zip(whole["columns"], cells)) for cells in whole["data"]]
    if _is_keyed(whole, kinds):
        return [
            {"file_name": name, **(value if isinstance(value, dict) else {"text": value})}
            for name, value in whole.items()
        ]
    lists = {name: len(value) for name, value in whole.items() if isinstance(value, list)}
    of_objects = [name for name in lists if any(isinstance(each, dict) for each in whole[name])]
    if kinds == {list} and len(whole) == len(of_objects) == 1:
        return list(values[0])
    if kinds == {list} and len(set(lists.values())) == 1 and not of_objects:
        return [dict(zip(whole, cells)) for cells in zip(*values)]
    sizes = ", ".join(f"{count:,} in {name!r}" for name, count in list(lists.items())[:5])
    doubt = f"is one JSON object with lists ({sizes})"
    if lists and kinds <= {list, dict}:
        raise BadData(f"it {doubt}, and which are the rows is not clear; save those as an array")
    if of_objects or len(set(lists.values())) < len(lists):
        message = f"{path} {doubt}, and is read as one row; if it is one, put it in [ ]"
        warnings.warn(printable(message), RuntimeWarning, stacklevel=1)
    return None


def _is_indexed_alike(columns: list[dict[str, Any]]) -> bool:
    index = list(columns[0])
    return bool(index) and all(map(str.isdecimal, index)) and all(list(c) == index for c in columns)


def _is_keyed(whole: dict[str, Any], kinds: set[type]) -> bool:
    if not whole:
        return False
    if all(is_media_name(name) or name.isdecimal() for name in whole):
        return True
    if kinds == {dict}:
        return len(whole) > 1 and bool(set.intersection(*map(set, whole.values())))
    return len(whole) > _MOST_COLUMNS and kinds in ({str}, {list})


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
