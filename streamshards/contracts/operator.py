"""The contract of an operator."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any


class Operator(ABC):
    """A stage with a memory, for `pipeline.apply`: it takes items in and lets items out.

    `push` and `flush` must be deterministic. Items are known by identity, so do not change or copy
    those that you hold. It never sees bad samples, and an exception that it raises ends the pass.

    Examples:
        >>> class Pairs(ss.Operator):
        ...     def __init__(self):
        ...         self.waiting = []
        ...     def push(self, sample):
        ...         self.waiting.append(sample)
        ...         if len(self.waiting) == 2:
        ...             yield [self.waiting.pop(0), self.waiting.pop()]
        >>> [len(pair) for pair in ss.shards("data/").apply(Pairs())]
        [2, 2, 2, 2]
    """

    @abstractmethod
    def push(self, item: Any, /) -> Iterable[Any]:
        """Takes one item, and yields or returns none, one or many.

        Args:
            item: A sample or a batch. To add a field, yield a new dict.
        """

    def flush(self) -> Iterable[Any]:
        """Yields what is still held, and leaves the operator empty.

        It is called at the end of an epoch, and under `by_shard` at the end of each shard.
        """
        return ()

    def state_dict(self) -> Any:
        """JSON, in which pushed items may stand as they are. They are saved as addresses.

        The default is the attributes that are not callable, less the settings that never changed.
        It is called often, but never while `push` or `flush` is part-way through. Dict order,
        integer keys, tuples, `Counter`, `OrderedDict` and simple `defaultdict`s come back as given.
        Anything else, such as a set or a NumPy number, raises an `ss.StateError` that names it.
        """
        return {name: value for name, value in vars(self).items() if not callable(value)}

    def load_state_dict(self, state: Any, /) -> None:
        """Restores the operator.

        Args:
            state: What `state_dict` gave, with the items in it read again.
        """
        vars(self).update(state)
