"""The contract of a source."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any


class Source(ABC):
    """Named parts, each an ordered run of samples. `ss.source` makes a pipeline of one.

    It is split among ranks, shuffled, and resumed on any world size, as tar shards are.

    Examples:
        >>> class Squares(ss.Source):
        ...     def parts(self):
        ...         return ["2", "3"]
        ...     def read(self, part, start):
        ...         return ({"square": n * n} for n in range(start, int(part)))
        >>> [sample["square"] for sample in ss.source(Squares())]
        [0, 1, 0, 1, 4]
    """

    @abstractmethod
    def parts(self) -> Iterable[Any]:
        """Names or paths, in a fixed order. Their text identifies the data in a saved state.

        It is called once, by `ss.source`. A name that is given twice is read twice.
        """

    @abstractmethod
    def read(self, part: Any, start: int) -> Iterable[dict[str, Any] | Exception]:
        """Yields the part's samples as dicts, the same ones in the same order each time.

        An exception that is yielded is a bad sample, and has a number like any other. One that is
        raised is a broken shard. `__key__` defaults to the number, and `__url__` to the part.

        It runs in a background thread, with several parts open at once under `shuffle`. So open
        files and connections inside it, and leave slow work to `map`. Ranks that share a part each
        read all of it.

        Args:
            part: One of the `parts`.
            start: The number of the first sample to yield.
        """

    def count(self, part: Any) -> int | None:
        """The number of samples, which makes `len(loader)` known. It is optional.

        Args:
            part: One of the `parts`.
        """
        return None

    def fingerprint(self, part: Any) -> object:
        """A value whose text changes with the content, so that a resume or a job can notice.

        It is optional, and is asked of every part at the start of each epoch, so keep it quick.

        Args:
            part: One of the `parts`.
        """
        return None
