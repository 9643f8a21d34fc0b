"""The `alt_text` stage."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from ...contracts.item import Item
from ...contracts.recipe import Recipe, Stage
from ...contracts.transform import StageContext, Transform
from ...core.errors import BadData, check_choice
from ...core.limits import DEFAULT_LIMITS, Limits
from ...core.members import (
    GZIPPED_TEXT,
    TEXT_FIELDS,
    Need,
    fields_of,
    find_field,
    has_turns,
    kind_of,
    missing,
    spellings,
)
from ...io.compression import gunzip
from ...io.text import decode_text, mend_surrogates, parse_json, refuse_lfs_pointer

_RECORD_KEYS = ("caption", "text")


@dataclass(frozen=True, repr=False)
class AltText(Transform):
    name = "alt_text"
    needs_samples = True
    handles_rows = True
    field: str | None = None
    missing: str = "error"
    limits: Limits = dataclasses.field(default=DEFAULT_LIMITS, repr=False)
    out: str = "text"
    follows_join: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        check_choice("missing", self.missing, "error", "empty")

    def needs(self) -> tuple[Need, ...]:
        if self.field is None:
            return (Need(TEXT_FIELDS),)
        fields = spellings(self.field)
        choices = self.field.split(";")
        is_member = all(
            kind_of(each.removesuffix(".gz")) in TEXT_FIELDS for each in map(str.lower, choices)
        )
        return (Need(fields if is_member else (*fields, "json")),)

    def joined_to(self, before: list[Stage], recipe: Recipe) -> list[Stage]:
        follows_join = any(stage.name == "join" for stage in before)
        return Transform.joined_to(
            dataclasses.replace(self, follows_join=follows_join), before, recipe
        )

    def makes(self) -> tuple[str, ...]:
        return (self.out,)

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        text = self.text_of(value)
        if text is None and self.missing == "error":
            what = f"field {self.field!r}" if self.field else "alt-text"
            raise BadData(f'{missing(what, value)}; missing="empty" accepts that')
        value[self.out] = mend_surrogates(text or "")
        return value

    def text_of(self, sample: dict[str, Any]) -> str | None:
        text = self._text_in(sample)
        if not text and (packed := [each for each in sample if str(each).endswith(GZIPPED_TEXT)]):
            unpacked = {each.removesuffix(".gz"): self._gunzip(sample[each]) for each in packed}
            return self._text_in(unpacked | sample)
        return text

    def _text_in(self, sample: dict[str, Any]) -> str | None:
        return self._named(sample, self.field) if self.field else self._usual(sample)

    def _usual(self, sample: dict[str, Any]) -> str | None:
        is_row = (record := self._record(sample)) is sample
        if has_turns({"texts": record.get("texts")}):  # a conversation, and no alt-texts
            record = {name: each for name, each in record.items() if name != "texts"}
        if text := _joined(record.get("texts"), pairs=True):
            return text
        if (member := _member(sample, "txt")) is not None:
            return as_text(sample[member])
        if self.follows_join and is_row and (own := find_field(sample, "text")):
            return as_text(sample[own])  # a row's own text, and not the caption that was joined
        names = [name for name in _RECORD_KEYS if name in record] or [
            found for name in _RECORD_KEYS if (found := find_field(record, name))
        ]
        texts = [as_text(record[name]) for name in names]
        return next(filter(None, texts), "") if texts or "texts" in record else None

    def _named(self, sample: dict[str, Any], choices: str) -> str | None:
        for choice in [choices] if choices in sample else choices.split(";"):
            if field := find_field(sample, choice):
                is_packed = field.endswith(GZIPPED_TEXT)
                value = self._gunzip(sample[field]) if is_packed else sample[field]
                if kind_of(field.removesuffix(".gz")) == "json":
                    return self._usual({"json": value})
            elif field := find_field(record := self._record(sample), choice):
                value = record[field]
            else:
                continue
            return _joined(value, pairs=True) if field == "texts" else as_text(value)
        return None

    def _gunzip(self, data: Any) -> Any:
        if not isinstance(data, bytes) or not data.startswith(b"\x1f\x8b"):
            return data  # an earlier stage has unpacked it
        return gunzip(data, "text", self.limits)

    def _record(self, sample: dict[str, Any]) -> dict[str, Any]:
        """The JSON member. A manifest's row is its own record."""
        member = _member(sample, "json")
        if member is None:
            return sample
        record = sample[member]
        if isinstance(record, bytes) or (isinstance(record, str) and record.startswith("{")):
            record = parse_json(record.encode() if isinstance(record, str) else record, self.limits)
        return record if isinstance(record, dict) else {}


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        refuse_lfs_pointer(value)
        return decode_text(value).replace("\r\n", "\n").replace("\r", "\n").strip()
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, list):
        return _joined(value, pairs=False)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise BadData(f"the text is a {type(value).__name__}, not a string")
    return str(value)


def _joined(entries: Any, pairs: bool) -> str:
    if not isinstance(entries, list):
        return as_text(entries)
    if pairs:
        if len(entries) == 1 and type(entries[0]) is list:
            return as_text(_second(entries[0]))
        entries = [_second(entry) if isinstance(entry, list) else entry for entry in entries]
    return "; ".join(dict.fromkeys(filter(None, map(as_text, entries))))


def _second(pair: list[Any]) -> Any:
    if len(pair) < 2:
        raise BadData(f"each entry of 'texts' must be a pair, not {str(pair)[:60]}")
    return pair[1]


def _member(sample: dict[str, Any], kind: str) -> str | None:
    found = [kind] if kind in sample else fields_of(sample, (kind,))
    if len(found) > 1:
        raise BadData(
            f"the sample has several texts ({', '.join(found)}); pick one with field=, or if the "
            'file names hold dots pass split="last-dot" to ss.shards'
        )
    return found[0] if found else None
