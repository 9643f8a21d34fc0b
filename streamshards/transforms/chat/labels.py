"""Which tokens are trained on. It goes by what a template writes, so that needs no marks."""

import itertools
import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

import numpy as np
from numpy.typing import NDArray

from ...core.errors import BadData

_TAG = r"<[^<>\s]+>"
_EDGE = 2  # so many tokens beside a picture may merge with what the processor puts there


def assistant_spans(
    prompt: str, frames: Sequence[str], answers: Sequence[str], controls: str
) -> Iterator[tuple[int, int]]:
    """Where each answer lies in the prompt, with the token that ends its turn.

    `frames` are what the template writes before, between and after answers that are one word.
    A template may trim a real answer, or add its tool calls.
    """
    token, at = f"(?:{controls}|{_TAG})", 0
    if len(frames) != len(answers) + 1:
        raise BadData("the chat template does not write each of the assistant's turns once")
    for number, (before, after, answer) in enumerate(zip(frames, frames[1:], answers), 1):
        shared = len(before)
        if not prompt.startswith(before, at):
            shared = next(n for n, each in enumerate(before) if not prompt.startswith(each, at + n))
        start, ending = at + shared, re.match(rf"\s*{token}", after)
        words = prompt.find(answer.strip(), start)
        least = start if words < 0 or prompt[start:words].strip() else words + len(answer.strip())
        if ending or number < len(answers):
            at = prompt.find(ending[0] if ending else after, least)
        else:
            at = prompt.rfind(after, least)
        if at < 0 or re.sub(token, "", before[shared:]).strip():
            raise BadData(f"the assistant's turn {number} is not found in what the template wrote")
        # A model that is prompted with "Assistant:" has to write the space itself.
        yield start - (prompt[start - 1 : start] == " "), at + (ending.end() if ending else 0)


def carried_over(
    chosen: NDArray[np.bool_], plain: list[int], expanded: list[int], placeholder: int | None
) -> NDArray[np.bool_]:
    """From the prompt's tokens to the processor's, in which each placeholder has become many."""
    if plain == expanded:
        return chosen
    result = np.zeros(len(expanded), bool)
    source, target = ("".join(map(chr, ids)) for ids in (plain, expanded))  # to search them
    places = [-1, *(n for n, token in enumerate(plain) if token == placeholder), len(plain)]
    texts = [(before + 1, stop) for before, stop in itertools.pairwise(places)]
    # A short text could be found anywhere, so it is looked for before the next long one.
    cores, at = [], 0
    for start, stop in texts:
        if stop - start > 3 * _EDGE:
            if (at := target.find(source[start + _EDGE : stop - _EDGE], at)) < 0:
                raise BadData("the processor changes the text, so its labels are not known")
            cores.append((start + _EDGE, at, stop - start - 2 * _EDGE))
            at += cores[-1][2]
    at = 0
    for start, stop in texts:
        if stop - start > 3 * _EDGE:
            low, found, size = cores.pop(0)
        else:
            gap = target[at : cores[0][1] if cores else None]
            matcher = SequenceMatcher(None, source[start:stop], gap, autojunk=False)
            low, found, size = matcher.find_longest_match()
            low, found = low + start, found + at
        while size and low > start and found > at and source[low - 1] == target[found - 1]:
            low, found, size = low - 1, found - 1, size + 1
        while size and low + size < stop and target.startswith(source[low + size], found + size):
            size += 1
        result[found : found + size], at = chosen[low : low + size], found + size
    return result
