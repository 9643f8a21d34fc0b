"""Notices a job whose samples mostly have no alt-text."""

import contextlib
import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ...core.errors import BadData
from ...core.limits import Limits
from ...core.members import fields_of
from ...io.text import parse_json

log = logging.getLogger("streamshards")
_ENOUGH_SAMPLES, _MOST_KEYS, _KEYS_SHOWN = 100, 1000, 30


@dataclass
class MissingAlt:
    """`keys` are the JSON keys of the samples that have none."""

    samples: int = 0
    without: int = 0
    keys: Counter[str] = field(default_factory=Counter)
    told: bool = False

    @classmethod
    def among(cls, samples: list[dict[str, Any]], limits: Limits) -> "MissingAlt":
        without = [sample for sample in samples if not sample["text"].strip()]
        found = cls(len(samples), len(without))
        for sample in without:
            for member in fields_of(sample, ("json",)):
                with contextlib.suppress(BadData):
                    if isinstance(record := parse_json(sample[member], limits), dict):
                        found.keys.update(key[:60] for key in record)
        return found

    def add(self, other: "MissingAlt") -> None:
        self.samples += other.samples
        self.without += other.without
        if len(self.keys) < _MOST_KEYS:
            self.keys.update(other.keys)

    def tell(self, at_end: bool) -> None:
        """Warns once, and early enough for a long job to be stopped."""
        enough = at_end or self.samples >= _ENOUGH_SAMPLES
        if enough and 2 * self.without > self.samples and not self.told:
            self.told = True
            keys = ", ".join(repr(key) for key, _ in self.keys.most_common(_KEYS_SHOWN))
            log.warning(
                "found no alt-text in %d of %d samples, which are captioned without it. It is "
                "taken from a .txt member, or from the JSON's 'texts', 'caption' or 'text'. %s",
                self.without,
                self.samples,
                f"Their JSON has the keys {keys}" if keys else "They have no JSON keys",
            )
