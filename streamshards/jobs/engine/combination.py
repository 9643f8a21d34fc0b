"""The last phase of a job, as its sink describes it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ...sidecars.record import ShardRecord
from ..folder.folder import Folder

# The finished shards of a job that is whole, by name and in order.
Finished: TypeAlias = Mapping[str, ShardRecord]


class Whole(NamedTuple):
    """A job whose shards are all done, and the one that it is held against."""

    folder: Folder
    finished: Finished
    reference: "Whole | None" = None


class Combination(ABC):
    """Files that each draw on the outputs of all shards. Making one must cost nothing."""

    paths: Sequence[str] = ()

    def write(self, number: int, file: Any) -> int:
        """Writes that one of the `paths`, and returns how many samples it holds."""
        raise IndexError(number)

    @abstractmethod
    def write_last(self, file: Any) -> None:
        """Writes `layout.merged`, once all `paths` are there."""

    def close(self) -> None:  # noqa: B027
        """Is called however it ends."""
