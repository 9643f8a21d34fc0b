"""The `choose` stage, which draws one of a sample's captions."""

import bisect
import dataclasses
import itertools
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...contracts.item import Item
from ...contracts.transform import StageContext, Transform
from ...core.errors import BadData, ConfigError, check_names, check_positive
from ...core.limits import Limits
from ...core.seeds import uniform
from ...io.text import mend_surrogates
from ..records import Values
from .alt_text import as_text

_ABSENCES_TO_WARN_OF = 200


def caption_weights(weights: Any) -> dict[str, float]:
    """Sorted by name, so that the order in which they were given changes no draw."""
    if not isinstance(weights, Mapping):
        weights = dict.fromkeys(check_names("weights", weights), 1)
    chances = {
        name: check_positive(f"the weight of {name!r}, if not 0,", weights[name])
        for name in sorted(check_names("weights", list(weights)))
        if weights[name] != 0
    }
    if not chances:
        raise ConfigError("choose() needs a field with a weight above 0")
    return chances


@dataclass(frozen=True, repr=False)
class Choose(Transform):
    name = "choose"
    needs_samples = True
    handles_rows = True
    weights: dict[str, float]
    out: str
    limits: Limits = dataclasses.field(repr=False)
    # How often each field was absent before it was first seen. A misspelled one never is.
    _absences: Counter[str] = dataclasses.field(default_factory=Counter, repr=False, compare=False)

    @property
    def is_random(self) -> bool:
        return True

    def makes(self) -> tuple[str, ...]:
        return (self.out,)

    def joined_to(self, before: list[Any], recipe: Any) -> list[Any]:
        return [*before, self]  # to overwrite `out` is its purpose

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        values, seed = Values(value, self.limits), context.seed(item)
        found = {
            name: texts
            for name in self.weights
            if (texts := self._texts(values, name, value.get(f"{name}_flags")))
        }
        if not found:
            raise BadData(
                f"each of {list(self.weights)} is absent, empty or flagged; {values.described()}"
            )
        bounds = list(itertools.accumulate(self.weights[name] for name in found))
        drawn = bisect.bisect(bounds, uniform(seed, 0) * bounds[-1], hi=len(bounds) - 1)
        texts = list(found.values())[drawn]
        value[self.out] = mend_surrogates(texts[int(uniform(seed, 1) * len(texts))])
        return value

    def _texts(self, values: Values, name: str, flags: Any) -> list[str]:
        content = values.get(name)
        if self._absences[name] >= 0:
            self._absences[name] = self._absences[name] + 1 if content is None else -1
            if self._absences[name] == _ABSENCES_TO_WARN_OF:
                warnings.warn(
                    f"choose() has found {name!r} in none of the first {_ABSENCES_TO_WARN_OF} "
                    f"samples. As for the last, {values.described()}",
                    stacklevel=1,
                )
        if flags:
            return []
        entries = content if isinstance(content, list | tuple) else [content]
        if name == "texts":  # pairs of a kind and a text, as `alt_text` reads them
            entries = [each[-1] if isinstance(each, list) and each else each for each in entries]
        return [text for text in map(as_text, entries) if text.strip()]
