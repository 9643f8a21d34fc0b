"""What travels through a running pipeline."""

from typing import Any, TypeAlias

from ..core.errors import StreamShardsError
from .address import Address
from .position import Position


class Item:
    """A sample or a batch. With no value it marks one that was dropped, an error or a boundary.

    `position` is where the stream stands once the item is delivered. It is None while earlier
    samples are still held back, as in a batch that is filling. `count` is the number of samples
    that the item stands for, and `salt` joins their shard and key in seeding them. `address` is
    what its node needs to make it again.
    """

    __slots__ = (
        *("address", "boundary", "count", "error", "is_judged", "key", "lane"),
        *("line", "position", "removed_by", "rows", "salt", "url", "value"),
    )

    def __init__(
        self,
        value: Any,
        url: str,
        key: str | None,
        salt: int,
        position: Position | None,
        address: Address = None,
    ) -> None:
        self.value, self.url, self.key, self.salt, self.position = value, url, key, salt, position
        self.address = address
        self.count = 1
        self.rows: tuple[int, int] | None = None  # of a batch: the real ones, and with padding
        self.line = 0  # in a manifest
        self.lane = 0  # among those of this rank
        self.error: StreamShardsError | None = None
        self.removed_by: str | None = None  # the label of the stage that dropped it
        self.is_judged = False  # by an `EndlessGuard`, once it is dropped
        self.boundary = False

    def fail(self, error: StreamShardsError, cause: BaseException | None = None) -> "Item":
        error.__cause__ = cause or error.__cause__
        self.value, self.error = None, error
        return self


def boundary(position: Position | None) -> Item:
    """Ends a shard for `by_shard`, or an epoch for `epoch_samples`. No batch crosses it."""
    item = Item(None, "", None, 0, position)
    item.count, item.boundary = 0, True
    return item


def gone() -> Item:
    """Stands for a held item from a part that a mix no longer has."""
    item = Item(None, "", None, 0, None)
    item.count = 0
    return item


Chunk: TypeAlias = list[Item]
