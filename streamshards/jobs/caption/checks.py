"""Tells what is wrong with a caption, from its text alone."""

import re
from collections.abc import Iterator
from typing import Any

CHECKS = ("cut", "loop", "empty", "refusal", "copy")
# A script without spaces counts by the character.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]|[^\W_\u0e00-\u0eff\u3040-\u9fff]+")
_STUTTER = re.compile(r"(\S.{0,7}?)\1{15}")
_REFUSAL = re.compile(
    r"\W*(?:(?:i'm|i am) (?:\w+ )?(?:sorry|unable|not able|afraid)|i apologi[sz]e|as an ai\b"
    r"|sorry,? (?:but )?(?:i|as)\b|(?:unfortunately,? )?i (?:cannot|can't|can not|won't|will not"
    r"|must decline|(?:do not|don't) see (?:an|any) image))"
)
# What a model puts around an alt-text that it only repeats.
_FILLER = {
    *("a", "an", "the", "this", "it", "is", "s", "of", "in", "on", "at", "with", "and", "by"),
    *("for", "image", "photo", "photograph", "picture", "alt", "text", "caption", "title"),
    *("titled", "shows", "showing", "depicts", "says", "reads"),
}
_RUN, _TAIL = 4, 40
_REPEATED_SHARE, _NEW_SHARE = 0.35, 0.1


class Cut(str):
    """A caption that the token limit ended."""


class Refusal(str):
    """A reply that a server marked as a refusal."""


def flags_of(caption: Any, alt: str) -> list[str]:
    """Structured output is judged by its texts together, unless they are only a part of it."""
    if not isinstance(caption, str):
        leaves = list(_leaves(caption))
        flags = flags_of("\n".join(each for each in leaves if isinstance(each, str)), alt)
        is_all_text = bool(leaves) and all(isinstance(each, str) for each in leaves)
        return [flag for flag in flags if is_all_text or flag not in ("empty", "copy")]
    text = caption.casefold().replace("’", "'")
    words = _WORD.findall(text)
    found = (
        isinstance(caption, Cut),
        _repeats(words) or _repeats(words[-_TAIL:]) or bool(_STUTTER.search(text)),
        not words,
        isinstance(caption, Refusal) or bool(_REFUSAL.match(text)),
        _copies(words, _WORD.findall(alt.casefold())),
    )
    return [flag for flag, holds in zip(CHECKS, found) if holds]


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _leaves(inner)
    else:
        yield value


def _repeats(words: list[str]) -> bool:
    runs = list(zip(*(words[start:] for start in range(_RUN))))
    repeated = len(runs) - len(set(runs))
    return repeated >= max(_RUN, _REPEATED_SHARE * len(runs))


def _copies(words: list[str], alt: list[str]) -> bool:
    """It has half the alt-text's words or more, and next to none of its own."""
    own, given = set(words) - _FILLER, set(alt) - _FILLER
    if not own or not given:
        return bool(words) and words == alt
    return len(own - given) <= _NEW_SHARE * len(own) and 2 * len(own & given) >= len(given)
