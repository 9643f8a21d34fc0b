"""Renaming and picking fields. As in webdataset, `"jpg;png"` means the first that is there."""

from dataclasses import dataclass
from typing import Any

from ..contracts.item import Item
from ..contracts.transform import StageContext, Transform
from ..core.members import Need, missing

_ALWAYS_KEPT = ("__key__", "__url__", "__valid__")


def _find(sample: dict[str, Any], choices: str) -> str:
    for field in choices.split(";"):
        if field in sample:
            return field
    raise missing(f"field {choices!r}", sample)


def _needs(all_choices: Any) -> tuple[Need, ...]:
    return tuple(Need(tuple(each.split(";"))) for each in all_choices if each not in _ALWAYS_KEPT)


@dataclass(frozen=True, repr=False)
class Rename(Transform):
    name = "rename"
    handles_rows = True
    names: dict[str, str]

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        found = {new: _find(value, old) for new, old in self.names.items()}
        gone = set(found.values()).difference(_ALWAYS_KEPT)
        kept = {field: content for field, content in value.items() if field not in gone}
        return kept | {new: value[old] for new, old in found.items()}

    def needs(self) -> tuple[Need, ...]:
        return _needs(self.names.values())

    def makes(self) -> tuple[str, ...]:
        return tuple(self.names)


@dataclass(frozen=True, repr=False)
class Keep(Transform):
    name = "keep"
    handles_rows = True
    fields: tuple[str, ...]

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        return {field: value[field] for field in _ALWAYS_KEPT + self.fields if field in value}


@dataclass(frozen=True, repr=False)
class ToTuple(Transform):
    name = "to_tuple"
    handles_rows = True
    fields: tuple[str, ...]

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        return tuple(
            value[_find(value, choices)] for spec in self.fields for choices in _words(spec, value)
        )

    def needs(self) -> tuple[Need, ...]:
        return _needs(choices for spec in self.fields for choices in spec.split())


def _words(spec: str, sample: dict[str, Any]) -> list[str]:
    """webdataset spells two fields "jpg;png cls", but a column's own name may have a space."""
    if " " not in spec or any(" " in name and name in sample for name in spec.split(";")):
        return [spec]
    return spec.split()
