"""The contract of a source."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any


class Source(ABC):
    """Named parts, each an ordered run of samples. `ss.source` makes a pipeline of one.

        class Lines(ss.Source):
            def parts(self):
                return ["a.txt", "b.txt"]

            def read(self, part, start):
                with open(part) as file:
                    for line in itertools.islice(file, start, None):
                        yield {"text": line}

    It is split among ranks, shuffled, and resumed on any world size, as tar shards are.
    """

    @abstractmethod
    def parts(self) -> Iterable[Any]:
        """Names or paths, in a fixed order. Their text identifies the data in a saved state."""

    @abstractmethod
    def read(self, part: Any, start: int) -> Iterable[dict[str, Any] | Exception]:
        """The part's samples from number `start` on, the same each time.

        An exception that is yielded is a bad sample, and has a number like any other. One that is
        raised is a broken shard. `__key__` defaults to the number, and `__url__` to the part.
        """

    def count(self, part: Any) -> int | None:
        """The number of samples in the part, which makes `len(loader)` known."""
        return None

    def fingerprint(self, part: Any) -> object:
        """A value whose text changes with the part's content, so that a resume can notice."""
        return None
