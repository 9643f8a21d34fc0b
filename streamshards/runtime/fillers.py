"""The repeats that a rank gives while others still have data, and their `__valid__` flags."""

import contextlib
import copy
from collections.abc import Callable, Generator
from typing import Any

import torch

from ..core.errors import StreamShardsError
from .prefetch import Prefetch


def fillers(
    open_again: Callable[[bool], Prefetch], last: Any, given: int
) -> Generator[Any, None, None]:
    """The rank's own data again, else anyone's, else its last batch. Resumes after `given`."""
    for own in (True, False):
        found = True
        while found:
            found = False
            with contextlib.closing(open_again(own)) as stream:
                while stream.refill():
                    for item in reversed(stream.pending):
                        if item.position is not None:
                            item.position.settle()
                        if item.value is not None:
                            found, given = True, given - 1
                            if given < 0:
                                yield _marked_invalid(item.value)
    if last is None:
        raise StreamShardsError('this rank has no sample to pad with; give it data, or even="off"')
    while True:
        yield _marked_invalid(copy.deepcopy(last))


def mark_valid(value: Any) -> None:
    for sample in _dicts_of(value):
        sample.setdefault("__valid__", True)


def _marked_invalid(value: Any) -> Any:
    for sample in _dicts_of(value):
        flags = sample.get("__valid__")
        sample["__valid__"] = torch.zeros_like(flags) if isinstance(flags, torch.Tensor) else False
    return value


def _dicts_of(value: Any) -> list[dict[str, Any]]:
    return [each for each in (value if type(value) is list else [value]) if isinstance(each, dict)]
