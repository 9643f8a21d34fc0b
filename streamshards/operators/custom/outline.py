"""An operator's state with each pushed item replaced by a number.

Containers become tuples that start with their kind, so dict order, integer keys and tuples all
survive JSON.
"""

import reprlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ...core.errors import StateError

_ITEM, _LIST, _TUPLE, _DICT = range(4)
# The kinds from `_DICT` on. Any other mapping comes back as a dict.
_EMPTY_DICTS: list[Any] = [
    {},
    OrderedDict(),
    Counter(),
    *map(defaultdict, (list, dict, int, float)),
]


def outline_of(state: Any, number_of: Callable[[Any], int | None], owner: str) -> tuple[Any, int]:
    """The outline and the number of values in it. `number_of` knows the pushed items."""
    size = 0

    def outline(value: Any) -> Any:
        nonlocal size
        size += 1
        if (number := number_of(value)) is not None:
            return _ITEM, number
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, dict):
            return _dict_kind(value), *(outline(each) for pair in value.items() for each in pair)
        if isinstance(value, list | tuple):
            return _LIST if isinstance(value, list) else _TUPLE, *map(outline, value)
        raise StateError(
            f"{owner}.state_dict() holds {reprlib.repr(value)} of type {type(value).__name__}, "
            "which is neither JSON nor a pushed item. Items are known by identity, so hold the "
            "item itself and not a copy or a part of it"
        )

    try:
        return outline(state), size
    except RecursionError:
        raise StateError(f"{owner}.state_dict() holds itself, or is nested too deeply") from None


def _dict_kind(mapping: dict[Any, Any]) -> int:
    factory = getattr(mapping, "default_factory", None)
    for kind, empty in enumerate(_EMPTY_DICTS, _DICT):
        if type(empty) is type(mapping) and getattr(empty, "default_factory", None) is factory:
            return kind
    return _DICT


def filled(outline: Any, items: Sequence[Any]) -> Any:
    if not isinstance(outline, tuple):
        return outline
    if outline[0] == _ITEM:
        return items[outline[1]]
    inner = [filled(each, items) for each in outline[1:]]
    if outline[0] >= _DICT:
        mapping = _EMPTY_DICTS[outline[0] - _DICT].copy()
        mapping.update(dict(zip(inner[::2], inner[1::2])))
        return mapping
    return inner if outline[0] == _LIST else tuple(inner)
