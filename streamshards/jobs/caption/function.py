"""What the functions of caption jobs have in common."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from ...api.pipeline import Pipeline
from ...core.errors import BadData
from ...core.limits import Limits
from ...core.members import fields_of
from ...io.text import parse_json
from ..engine.calls import JobFunction
from .junk_alt import useful_part
from .missing_alt import MissingAlt, labels_of
from .pictures import SUBJECT
from .prompts import Prompts
from .retry import Columns

_NOT_OF_A_ROW = ("image", "text")


class CaptionFunction(JobFunction, ABC):
    """A user's own captioner has no `prompts`, and is given the alt-text."""

    def __init__(
        self, columns: Columns, prompts: Prompts | None, alt_field: str | None, limits: Limits
    ) -> None:
        self.columns, self.prompts = columns, prompts
        self.missing_alt = MissingAlt(prompts is None or prompts.uses_alt, alt_field)
        self._limits = limits

    @property
    def types(self) -> dict[str, Any]:
        return self.columns.types

    @abstractmethod
    def ask(
        self, batch: dict[str, Any], name: str, attempt: int, places: list[int]
    ) -> Sequence[Any]:
        """A caption or an exception for each of those samples."""

    @abstractmethod
    def batched(self, samples: Pipeline, size: int) -> Pipeline:
        """Batches that have a list for each field of `request_for`."""

    def request_for(self, sample: dict[str, Any]) -> dict[str, Any]:
        """Runs in the loader's threads."""
        key, alt, prompts = str(sample["__key__"]), sample["text"], self.prompts
        record = self._record(sample) if (prompts and prompts.uses_json) or not alt.strip() else {}
        used = useful_part(alt) if prompts and prompts.drops_junk else alt
        subject = sample.get(SUBJECT)
        return {
            "__key__": key,
            "text": alt,
            "used text": used,
            "image": sample["image"],
            "labels": labels_of(alt, used, record),
            "questions": {
                name: prompts.question(name, used, record, key, subject) if prompts else alt
                for name in self.columns.names
            },
        }

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[Any]]:
        self.missing_alt.add(batch["labels"])
        return self.columns.of(batch, lambda *request: self.ask(batch, *request))

    def _record(self, sample: dict[str, Any]) -> dict[str, Any]:
        """The JSON member. A manifest's row is its own record."""
        for member in fields_of(sample, ("json",)):
            record = sample[member]
            with contextlib.suppress(BadData):
                record = parse_json(record, self._limits) if isinstance(record, bytes) else record
            return record if isinstance(record, dict) else {}
        return {
            name: value
            for name, value in sample.items()
            if not (name.startswith("__") or name in _NOT_OF_A_ROW or isinstance(value, bytes))
        }
