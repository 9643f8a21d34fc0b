"""Picks the way to read a URL."""

from dataclasses import dataclass

from ..core.concurrency import CancelScope
from ..core.urls import local_path, scheme_of
from . import stores
from .connection import Connect
from .http import connect_http
from .pipe import connect_pipe, connect_stdin
from .shard_cache import CachingStream, ShardCache
from .streams import LocalStream, RemoteStream, Stream

_CONNECT: dict[str, Connect] = {
    "pipe": connect_pipe,
    "stdin": connect_stdin,
    "http": connect_http,
    "https": connect_http,
}


@dataclass(frozen=True)
class Transport:
    retries: int = 3
    timeout: float = 120.0
    cache: ShardCache | None = None

    def open(self, url: str, offset: int, scope: CancelScope) -> Stream:
        """Never waits for the network: a remote stream connects in the background."""
        path = local_path(url)
        if path is not None:
            return LocalStream(path, offset)
        scheme = scheme_of(url)
        cache, retries = (None, 0) if scheme == "stdin" else (self.cache, self.retries)
        if cache and (cached := cache.open(url, offset)):
            return cached
        connect = _CONNECT.get(scheme) or (
            stores.connect_store if stores.serves(scheme) else stores.connect_gopen
        )
        stream = RemoteStream(url, offset, connect, retries, self.timeout, scope)
        return CachingStream(stream, cache, url) if cache and not offset else stream
