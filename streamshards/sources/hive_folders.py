"""Columns that stand in the names of folders, as in `label=cat/`, with pyarrow's rules."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

from ..core.urls import ShardUrl, name_parts

_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"-?0*[0-9]{1,10}")


class FolderColumns:
    """A column holds numbers if all its values fit an int32. A file that is alone has none."""

    def __init__(self, urls: Sequence[ShardUrl]) -> None:
        self._are_numbers: dict[str, bool] = {}
        for url in urls if len(urls) > 1 or urls[0].folder else ():
            for name, text in _texts_in(url).items():
                is_number = text == _NULL or (_WHOLE_NUMBER.fullmatch(text) and _fits(int(text)))
                self._are_numbers[name] = self._are_numbers.get(name, True) and bool(is_number)

    def of(self, url: ShardUrl) -> dict[str, str | int | None]:
        texts, values = _texts_in(url), dict[str, str | int | None]()
        for name, is_number in self._are_numbers.items():
            text = texts.get(name, _NULL)
            values[name] = None if text == _NULL else int(text) if is_number else text
        return values


def _texts_in(url: ShardUrl) -> dict[str, str]:
    """Of a file that was found in a folder, only the path below that counts."""
    if "=" not in url:
        return {}
    folders = (url.name.split("/") if url.folder else name_parts(url))[:-1]
    pairs = (folder.partition("=") for folder in folders)
    return {unquote(name): unquote(text) for name, equals, text in pairs if name and equals}


def _fits(number: int) -> bool:
    return -(1 << 31) <= number < 1 << 31
