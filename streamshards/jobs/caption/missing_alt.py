"""Notices a job whose samples mostly have no alt-text."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

log = logging.getLogger("streamshards")
_ENOUGH_SAMPLES, _MOST_KEYS, _KEYS_SHOWN = 100, 1000, 30
_SAMPLE, WITHOUT_ALT, _KEY = "samples", "without alt-text", "JSON key "
JUNK_ALT = "junk alt-text"


def labels_of(alt: str, used: str, record: Mapping[str, Any]) -> list[str]:
    """What is counted of a sample. `used` is what the model gets of its alt-text."""
    if alt.strip():
        return [_SAMPLE] if used else [_SAMPLE, JUNK_ALT]
    return [_SAMPLE, WITHOUT_ALT, *(f"{_KEY}{key[:60]}" for key in list(record)[:_KEYS_SHOWN])]


class MissingAlt:
    """Warns once, and early enough for a long job to be stopped."""

    def __init__(self, matters: bool, field: str | None) -> None:
        self._told, self._field = not matters, field
        self._counts: Counter[str] = Counter()

    def add(self, labels: Iterable[list[str]]) -> None:
        if not self._told and len(self._counts) < _MOST_KEYS:
            self._counts.update(label for each in labels for label in each)
            if self._counts[_SAMPLE] >= _ENOUGH_SAMPLES:
                self.tell(self._counts)

    def tell(self, counts: Counter[str]) -> None:
        if self._told or 2 * counts[WITHOUT_ALT] <= counts[_SAMPLE]:
            return
        self._told = True
        labels = (label for label, _ in Counter(dict(counts)).most_common())
        keys = [repr(each.removeprefix(_KEY)) for each in labels if each.startswith(_KEY)]
        usual = "a .txt member, or from the JSON's 'texts', 'caption' or 'text'"
        log.warning(
            "found no alt-text in %d of %d samples, which are captioned without it. It is taken "
            "from %s, and --alt-field names another place. %s",
            counts[WITHOUT_ALT],
            counts[_SAMPLE],
            repr(self._field) if self._field else usual,
            f"Their JSON has the keys {', '.join(keys[:_KEYS_SHOWN])}"
            if keys
            else "They have no JSON keys",
        )
