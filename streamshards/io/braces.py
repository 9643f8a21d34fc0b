"""Brace patterns, which are counted before they are expanded."""

import re

from braceexpand import braceexpand

from ..core.errors import ConfigError
from ..core.limits import Limits
from ..core.masking import mask

_TOKEN = re.compile(
    r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}|(\{[A-Za-z]\.\.[A-Za-z](?:\.\.-?\d+)?\})|[{},]"
)
_DEEPEST, _MOST_DIGITS, _SHOWN = 100, 100, 200


def expand_braces(patterns: list[str], limits: Limits) -> list[str]:
    total = 0
    for pattern in patterns:
        total += _count(pattern, limits.shards + 1)
        if total > limits.shards:
            raise ConfigError(limits.refusal("shards", f"{_shown(pattern)} names more shards"))
    urls: list[str] = []
    for pattern in patterns:
        try:
            urls += braceexpand(pattern, escape=False)
        except ValueError:
            raise ConfigError(
                f"the braces in {_shown(pattern)} do not match; write \\{{ or \\}} for a lone one"
            ) from None
    return urls


def _count(pattern: str, most: int) -> int:
    """Neighbouring groups multiply, and the choices between commas add up."""
    outer: list[tuple[int, int]] = []
    earlier_choices, choice = 0, 1
    for token in _TOKEN.finditer(pattern):
        if len(token[0]) > 2 * _MOST_DIGITS:
            raise ConfigError(f"a range in {_shown(pattern)} has over {_MOST_DIGITS} digits")
        if token[1]:
            choice *= abs(int(token[2]) - int(token[1])) // (int(token[3] or 1) or 1) + 1
        elif token[4]:
            choice *= len(list(braceexpand(token[4])))
        elif token[0] == "{":
            outer.append((earlier_choices, choice))
            earlier_choices, choice = 0, 1
            if len(outer) > _DEEPEST:
                raise ConfigError(f"the braces in {_shown(pattern)} nest over {_DEEPEST} deep")
        elif outer and token[0] == ",":
            earlier_choices, choice = earlier_choices + choice, 1
        elif outer:
            group = earlier_choices + choice
            earlier_choices, choice = outer.pop()
            choice *= group
        choice = min(choice, most)
    return choice


def _shown(pattern: str) -> str:
    masked = mask(pattern)
    return repr(masked if len(masked) <= _SHOWN else f"{masked[:_SHOWN]}...")
