"""The contract of an operator."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any


class Operator(ABC):
    """A stage with a memory: it takes items in and lets items out. See `Pipeline.apply`.

        class Pairs(ss.Operator):
            def __init__(self):
                self.waiting = []

            def push(self, sample):
                self.waiting.append(sample)
                if len(self.waiting) == 2:
                    yield [self.waiting.pop(0), self.waiting.pop()]

    `push` and `flush` must be deterministic. Items are known by identity, and must not be changed.
    """

    @abstractmethod
    def push(self, item: Any, /) -> Iterable[Any]:
        """Takes one item, and yields none, one or many."""

    def flush(self) -> Iterable[Any]:
        """Yields what is still held, at the end of the input."""
        return ()

    def state_dict(self) -> Any:
        """JSON, in which pushed items may stand as they are. They are saved as addresses.

        The default is the attributes that are not callable, less the settings that never changed.
        """
        return {name: value for name, value in vars(self).items() if not callable(value)}

    def load_state_dict(self, state: Any, /) -> None:
        """Takes what `state_dict` gave, with the items in it read again."""
        vars(self).update(state)
