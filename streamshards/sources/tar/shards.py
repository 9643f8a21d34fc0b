"""A list of tar shards, and the reading of one of them."""

import contextlib
import functools
import hashlib
import os
import warnings
from collections.abc import Callable, Generator
from dataclasses import dataclass

from ...core.concurrency import CancelScope
from ...core.errors import BadData, ConfigError, ShardError, broken_shard, describe
from ...core.limits import Limits
from ...core.masking import mask, without_credentials
from ...core.members import Need
from ...core.urls import ShardUrl, local_path
from ...io.opening import Transport
from ...io.shard_cache import CachingStream
from ...io.streams import LocalStream, Stream
from .counts import Counts
from .pairing import Cursor, Entry, Pairing, find_last_runs
from .reader import TarReader


@dataclass(frozen=True, repr=False, eq=False)
class Shards:
    urls: list[ShardUrl]
    last_dot: bool
    require: tuple[Need, ...]
    counts: Counts
    transport: Transport
    limits: Limits

    def __repr__(self) -> str:
        more = f", ... {len(self.urls):,} in all" if len(self.urls) > 1 else ""
        return f"shards({mask(self.urls[0])!r}{more})"

    @functools.cached_property
    def fingerprint(self) -> str:
        listing = without_credentials("\n".join(self.urls)) + f"\n{self.last_dot}"
        return hashlib.sha256(os.fsencode(listing)).hexdigest()[:16]


class OpenShard:
    """Starts fetching when made. `next()` gives an entry, None at the end, or the shard's error."""

    def __init__(
        self,
        shards: Shards,
        number: int,
        cursor: Cursor,
        wanted: Callable[[int], bool] | None,
        needs: tuple[Need, ...],
        scope: CancelScope,
    ) -> None:
        self.url = str(shards.urls[number])
        self._shards, self._number, self._scope = shards, number, scope
        self._path = local_path(self.url)
        self._stream: Stream | None = None
        if self._path is None:
            with contextlib.suppress(BadData):  # raised again, in its turn, by the first read
                self._stream = shards.transport.open(self.url, cursor[0], scope)
        self._entries = self._read(cursor, wanted, shards.require + needs)
        self.next = functools.partial(next, self._entries, None)

    def close(self) -> None:
        self._entries.close()
        if self._stream:
            self._stream.close()

    def _read(
        self, cursor: Cursor, wanted: Callable[[int], bool] | None, needs: tuple[Need, ...]
    ) -> Generator[Entry | ShardError, None, None]:
        shards = self._shards
        try:
            self._stream = self._stream or shards.transport.open(self.url, cursor[0], self._scope)
            pairing = Pairing(
                TarReader(self._stream, shards.limits, cursor[0]),
                self.url,
                cursor=cursor,
                wanted=wanted,
                needs=needs,
                last_dot=shards.last_dot,
                last_runs=self._last_runs(),
                waiting_bytes=shards.limits.waiting_bytes,
            )
            yield from pairing
        except (BadData, OSError) as error:
            if shards.transport.cache and self._path is None:
                shards.transport.cache.forget(self.url)
            reason = describe(error)
        else:
            if isinstance(self._stream, CachingStream):
                self._stream.keep()
            if cursor[1] == 0:
                self._check_count(len(pairing.closed_keys))
            return
        yield broken_shard(self.url, reason)

    def _last_runs(self) -> dict[str, int]:
        """A plain local file that looks unsorted is paired from its headers."""
        stream, shards = self._stream, self._shards
        if self._path is None or shards.require:
            return {}
        if not isinstance(stream, LocalStream) or not stream.seekable:
            return {}
        with contextlib.closing(LocalStream(self._path, 0)) as headers:
            try:
                return find_last_runs(TarReader(headers, shards.limits), shards.last_dot)
            except BadData:
                return {}  # reading meets the same fault, after the samples before it

    def _check_count(self, found: int) -> None:
        counts, stated = self._shards.counts, None
        with contextlib.suppress(ConfigError):  # len() tells of counts that cannot be read
            stated = counts.of(self._number) if counts.in_use else None
        if stated is not None and stated != found:
            warnings.warn(
                f"{mask(self.url)} holds {found} samples but its count says {stated}, so len() is "
                "wrong; `streamshards index` counts again",
                RuntimeWarning,
                stacklevel=1,
            )
