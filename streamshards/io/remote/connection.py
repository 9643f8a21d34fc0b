"""What every way of fetching a URL has in common."""

import time
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeAlias

from ...core.concurrency import CancelScope
from ...core.errors import describe, is_local_fault

BLOCK = 1 << 20
CHANGED = "the shard changed while it was being read"
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified")


class Head(NamedTuple):
    """Comes before the bytes: where they start, and what is known of the whole object."""

    start: int = 0
    size: int | None = None
    version: str | None = None
    end_is_certain: bool = True


def version_in(details: Mapping[str, Any]) -> str | None:
    """From what a store of fsspec says of a file."""
    return next((str(details[name]) for name in _VERSION_FIELDS if name in details), None)


class Interrupted(Exception):
    """A failure that another try may not meet."""

    def __init__(self, reason: str, wait: float = 0.0) -> None:
        super().__init__(reason)
        # A moment, since the failure of a shard that was opened ahead is seen only later.
        self.not_before = time.monotonic() + wait


def failure_of(error: BaseException) -> BaseException:
    """What to raise for a client's error: a fault of this machine that it wraps, if any."""
    inner: BaseException | None = error
    while inner is not None:
        deeper = inner.__cause__ or inner.__context__
        if is_local_fault(inner) and not is_local_fault(deeper):
            return inner
        inner = deeper
    return Interrupted(describe(error))


Connection: TypeAlias = Generator[Head | bytes, None, None]
# Takes the URL, the offset wanted and a time-out. Raises Interrupted, or BadData if hopeless.
Connect: TypeAlias = Callable[[str, int, float, CancelScope], Connection]
