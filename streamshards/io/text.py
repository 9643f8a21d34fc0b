"""Text and JSON as people save them."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any, Protocol

from ..core.errors import BadData
from ..core.limits import Limits

_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
# Lenient about raw tabs and line breaks in strings, which scrapers leave there.
DECODER = json.JSONDecoder(strict=False)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def read_whole(file: _Readable, limits: Limits, limit: str) -> bytes:
    """All that is left of it, or BadData as soon as that is more than the field `limit` allows."""
    blocks, size = [], 0
    while block := file.read(1 << 20):
        blocks.append(block)
        if (size := size + len(block)) > getattr(limits, limit):
            raise BadData(limits.refusal(limit, "it has more bytes"))
    return b"".join(blocks)


def lines_of(file: IO[str], limits: Limits) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(limits.text_bytes + 1), ""), 1):
        if len(line) > limits.text_bytes:
            raise BadData(limits.refusal("text_bytes", f"line {number} has more characters"))
        yield line


def refuse_lfs_pointer(data: object) -> None:
    if isinstance(data, bytes) and data.startswith(_LFS_POINTER):
        raise BadData("it is a Git LFS pointer and not the file itself; run `git lfs pull`")


def encoding_of(start: bytes) -> str:
    """What the byte-order mark says. The names with a byte order in them are only guesses."""
    encoding = json.detect_encoding(start)
    return "utf-8" if encoding.endswith(("-le", "-be")) else encoding


def decode_text(data: bytes) -> str:
    """UTF-8, or what a byte-order mark says. Anything else is refused, not guessed."""
    try:
        text = data.decode(encoding_of(data), "surrogatepass")
    except UnicodeDecodeError as error:
        raise BadData(f"the text is not {error.encoding.upper()} (byte {error.start})") from None
    if "\0" in text and "\0" in text.rstrip("\0"):
        raise BadData("the text holds NUL bytes: it is binary, or UTF-16 with no byte-order mark")
    return text.rstrip("\0")


def mend_surrogates(text: str) -> str:
    """Replaces halves of surrogate pairs, which no tokenizer accepts, by U+FFFD."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text


def check_depth(text: str, limits: Limits) -> None:
    if len(text) > limits.json_depth < text.count("[") + text.count("{"):
        depth = 0
        for token in _STRING_OR_BRACKET.finditer(text):
            depth += (token[0] in "[{") - (token[0] in "]}")
            if depth > limits.json_depth:
                raise BadData(limits.refusal("json_depth", "the JSON is nested deeply"))


def parse_json(data: bytes, limits: Limits) -> Any:
    text = data.decode("ascii") if data.isascii() and 0 not in data else decode_text(data)
    check_depth(text, limits)
    try:
        if text[:1] == "{":  # `decode` would search for white space on both sides
            record, end = DECODER.raw_decode(text)
            if text[end:] in ("", "\n"):
                return record
        return DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        refuse_lfs_pointer(data)
        raise BadData(f"the JSON is not valid ({error})") from None


def refuse_repeated_keys(data: bytes) -> None:
    """Of a JSON object that `parse_json` has accepted, and of which it kept only the last."""
    refuse_repeats(
        [key for key, _ in json.loads(decode_text(data), strict=False, object_pairs_hook=list)]
    )


def refuse_repeats(keys: list[Any]) -> None:
    if len(set(keys)) < len(keys):
        raise BadData(f"the key {Counter(keys).most_common(1)[0][0]!r} is repeated")
