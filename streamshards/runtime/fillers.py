"""The repeats that a rank gives while others still have data."""

import contextlib
import copy
from collections.abc import Callable, Generator
from typing import Any

from ..contracts.item import Item
from ..core.errors import StreamShardsError
from .prefetch import Prefetch


def fillers(
    open_again: Callable[[bool], Prefetch], last: Any, given: int
) -> Generator[Item, None, None]:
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
                                yield item
    if last is None:
        raise StreamShardsError('this rank has no sample to pad with; give it data, or even="off"')
    while True:
        yield Item(copy.deepcopy(last), "", None, 0, None)
