"""Finds a named value in a sample: among its fields, or in its JSON."""

from collections.abc import Mapping
from typing import Any

from ..core.errors import BadData
from ..core.limits import Limits
from ..core.members import fields_of, find_field
from ..io.text import decode_text, parse_json

_SHOWN = 30


class Values:
    """The JSON is parsed once, and only if it is needed."""

    def __init__(self, sample: Mapping[str, Any], limits: Limits) -> None:
        if not isinstance(sample, Mapping):
            raise BadData(f"the sample is a {type(sample).__name__}, which has no fields")
        self._sample, self._limits = sample, limits
        self._record: Mapping[str, Any] | None = None

    def get(self, name: str) -> Any:
        """None if it is not there."""
        if name in self._sample:
            return self._sample[name]
        for holder in (self._json(), self._sample):
            if (field := find_field(holder, name)) is not None:
                return holder[field]
        return None

    def id_in(self, name: str) -> str:
        value = self.get(name)
        if isinstance(value, bytes):
            return decode_text(value).strip()
        if isinstance(value, str | int):
            return str(value).strip()
        if value is not None:
            raise BadData(f"{name!r} must be a text or a whole number, not {value!r:.60}")
        raise BadData(f"the sample has no value for {name!r}; {self.described()}")

    def described(self) -> str:
        fields = [name for name in self._sample if not str(name).startswith("__")][:_SHOWN]
        keys = list(self._json())[:_SHOWN]
        return f"its fields are {fields}" + (f", and its JSON has {keys}" if keys else "")

    def _json(self) -> Mapping[str, Any]:
        if self._record is None:
            found = ["json"] if "json" in self._sample else fields_of(self._sample, ("json",))
            record = self._sample[found[0]] if len(found) == 1 else None
            if isinstance(record, bytes | str):
                data = record if isinstance(record, bytes) else record.encode()
                record = parse_json(data, self._limits)
            self._record = record if isinstance(record, Mapping) else {}
        return self._record
