"""A list of tar shards, and the reading of one of them."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...contracts.node import unknown_length
from ...core.errors import (
    BadData,
    ConfigError,
    MalformedData,
    broken_shard,
    describe,
    is_local_fault,
    local_fault,
)
from ...core.limits import Limits
from ...core.masking import mask, printable, without_credentials
from ...core.members import Need, image_fields
from ...core.urls import ShardUrl, local_path
from ...io.content_digests import END_BYTES, file_stamp, remote_version
from ...io.opening import Transport
from ...io.remote.shard_cache import CachingStream
from ...io.streams import LocalStream, Stream
from ..job_shards import JobShard, listed_shards
from ..parts.seeking import Entries, PartRequest, SeekingSource, check_count
from .counts import Counts
from .layout import FileLayout, Layout
from .links import Links
from .pairing import Pairing
from .reader import TarReader

_PLAIN_NOTES = 3  # such as README and LICENSE


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Shards(SeekingSource):
    urls: list[ShardUrl]
    last_dot: bool
    require: tuple[Need, ...]
    counts: Counts
    transport: Transport
    limits: Limits
    thorough: bool = False  # see `FileLayout`
    of_job: Sequence[JobShard] = ()

    def __repr__(self) -> str:
        more = f", ... {len(self.urls):,} in all" if len(self.urls) > 1 else ""
        return f"shards({mask(self.urls[0])!r}{more})"

    def entries(self, request: PartRequest, cleanup: contextlib.ExitStack) -> Entries:
        return cleanup.enter_context(contextlib.closing(_OpenShard(self, request))).entries()

    def count_at(self, part: int) -> int:
        try:
            count = self.counts.of(part)
        except ConfigError as error:  # list(loader) asks too, and must not fail for it
            raise unknown_length(str(error)) from None
        if count is None:
            raise unknown_length(
                f"{mask(self.urls[part])} has no count; pass counts= to ss.shards, or run "
                "`streamshards index`"
            )
        return count

    def identity(self) -> dict[str, Any]:
        return {"shard list": self._listing}

    def pairing(self) -> str:
        return "last dot" if self.last_dot else "first dot"

    def arguments(self) -> dict[str, Any]:
        require = sorted({";".join(sorted(set(need.fields))) for need in self.require})
        return {"kind": "tars", "require": require} | (
            {"split": "last-dot"} if self.last_dot else {}
        )

    def for_job(self, known: Sequence[str], is_older: bool) -> "Shards":
        shards = listed_shards(self.urls)
        urls = [ShardUrl(shard.url) for shard in shards]
        counts = Counts(None, urls, self.transport)
        return dataclasses.replace(self, urls=urls, counts=counts, of_job=shards)

    def job_shards(self) -> list[JobShard]:
        return list(self.of_job)

    def version(self, shard: JobShard) -> str | None:
        if shard.file:  # a small one needs none: it is read again
            stamp = file_stamp(shard.file)
            return stamp.text if stamp and stamp.size > 2 * END_BYTES else None
        if self.transport.cache:  # the server cannot speak for a cached copy
            return None
        return remote_version(shard.url, self.transport.timeout)

    @functools.cached_property
    def _listing(self) -> str:
        listing = without_credentials("\n".join(self.urls)) + f"\n{self.last_dot}"
        return hashlib.sha256(os.fsencode(listing)).hexdigest()[:16]


class _OpenShard:
    """Starts fetching when made."""

    def __init__(self, shards: Shards, request: PartRequest) -> None:
        self.url = str(shards.urls[request.part])
        self._shards, self._request = shards, request
        self._path = local_path(self.url)
        self._stream: Stream | None = None
        if self._path is None:
            with contextlib.suppress(BadData):  # raised again, in its turn, by the first read
                self._stream = shards.transport.open(self.url, request.cursor[0], request.scope)

    def close(self) -> None:
        if self._stream:
            self._stream.close()

    def entries(self) -> Entries:
        shards, (_, cursor, wanted, needs, scope) = self._shards, self._request
        try:
            self._stream = self._stream or shards.transport.open(self.url, cursor[0], scope)
            tar = TarReader(self._stream, shards.limits, cursor[0])
            layout, links = self._from_headers()
            pairing = Pairing(
                tar,
                self.url,
                cursor=cursor,
                wanted=wanted,
                needs=shards.require + needs,
                last_dot=shards.last_dot,
                layout=layout,
                links=links,
                limits=shards.limits,
            )
            yield from pairing
        except (BadData, OSError, MemoryError) as error:
            if is_local_fault(error):
                raise local_fault(self.url, None, "read", describe(error)) from error
            if shards.transport.cache and self._path is None:
                shards.transport.cache.forget(self.url)
            failure = broken_shard(self.url, describe(error))
            failure.__cause__ = error if isinstance(error, MalformedData) else None
        else:
            if isinstance(self._stream, CachingStream):
                self._stream.keep()
            self._tell_passed_over(tar.trailing_bytes, pairing)
            if cursor[1] == 0:
                self._check_count(len(pairing.closed_keys) - len(pairing.metadata))
            return
        yield failure

    def _from_headers(self) -> tuple[Layout, Links | None]:
        """Not for a cached copy, which must give what its download gave."""
        path, stream, shards = self._path, self._stream, self._shards
        if path is None or not isinstance(stream, LocalStream) or not stream.seekable:
            return Layout(), None
        layout = FileLayout(
            path,
            shards.limits,
            last_dot=shards.last_dot,
            has_require=bool(shards.require),
            thorough=shards.thorough,
        )
        return layout, Links(path, shards.limits) if layout.is_plain else None

    def _tell_passed_over(self, trailing_bytes: int, pairing: Pairing) -> None:
        what = [f"{trailing_bytes:,} bytes after its end marker"] if trailing_bytes else []
        if images := [key for key, fields in pairing.metadata.items() if image_fields(fields)]:
            what.append(f"{images[0]!r} and all else in a folder named __like_this__")
        if pairing.without_extension > _PLAIN_NOTES:
            what.append(f"{pairing.without_extension:,} members with no extension")
        for each in what:
            message = f"{mask(self.url)}: passed over {each}, as webdataset does"
            warnings.warn(printable(message), RuntimeWarning, stacklevel=1)

    def _check_count(self, found: int) -> None:
        counts, stated = self._shards.counts, None
        with contextlib.suppress(ConfigError):  # len() tells of counts that cannot be read
            stated = counts.of(self._request.part) if counts.in_use else None
        check_count(self.url, stated, found, "`streamshards index` counts again")
