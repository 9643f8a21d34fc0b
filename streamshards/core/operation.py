"""One link of a recipe."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(frozen=True, repr=False)
class Operation:
    name: ClassVar[str]

    def __repr__(self) -> str:
        shown = [
            f"{field.name}={_show(value)}"
            for field in dataclasses.fields(self)
            if field.repr and (value := getattr(self, field.name)) != field.default
        ]
        return f"{self.name}({', '.join(shown)})"


def _show(value: Any) -> str:
    if callable(value):
        # An address would make the text differ from run to run.
        text = getattr(value, "__qualname__", None) or " ".join(repr(value).split())
        return re.sub(" at 0x[0-9a-f]+", "", text)
    return repr(value)
