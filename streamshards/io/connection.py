"""What every way of fetching a URL has in common."""

from collections.abc import Callable, Generator
from typing import NamedTuple, TypeAlias

from ..core.concurrency import CancelScope

BLOCK = 1 << 20


class Head(NamedTuple):
    """Comes before the bytes: where they start, and what is known of the whole object."""

    start: int = 0
    size: int | None = None
    version: str | None = None
    end_is_certain: bool = True


class Interrupted(Exception):
    """A failure that another try may not meet."""

    def __init__(self, reason: str, wait: float = 0.0) -> None:
        super().__init__(reason)
        self.wait = wait


Connection: TypeAlias = Generator[Head | bytes, None, None]
# Takes the URL, the offset wanted and a time-out. Raises Interrupted, or BadData if hopeless.
Connect: TypeAlias = Callable[[str, int, float, CancelScope], Connection]
