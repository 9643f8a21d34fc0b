"""Picks the way to read a URL."""

from dataclasses import dataclass

from ..core.concurrency import CancelScope
from ..core.urls import local_path, scheme_of
from .remote import stores
from .remote.connection import Connect
from .remote.http import connect_http
from .remote.hub import connect_hub, is_on_hub
from .remote.pipe import connect_pipe, connect_stdin, connect_tar_pipe
from .remote.shard_cache import CachingStream, ShardCache
from .streams import LocalStream, RemoteStream, Stream


@dataclass(frozen=True)
class Transport:
    retries: int = 3
    timeout: float = 120.0
    cache: ShardCache | None = None

    def open(self, url: str, offset: int, scope: CancelScope, is_tar: bool = True) -> Stream:
        """Never waits for the network: a remote stream connects in the background."""
        path = local_path(url)
        if path is not None:
            return LocalStream(path, offset)
        scheme = scheme_of(url)
        cache, retries = (None, 0) if scheme == "stdin" else (self.cache, self.retries)
        if cache and (cached := cache.open(url, offset)):
            return cached
        connect = connector_for(url, is_tar)
        stream = RemoteStream(url, offset, connect, retries, self.timeout, scope)
        return CachingStream(stream, cache, url) if cache and not offset else stream


def connector_for(url: str, is_tar: bool = True) -> Connect:
    scheme = scheme_of(url)
    if scheme == "pipe":
        return connect_tar_pipe if is_tar else connect_pipe
    if scheme == "stdin":
        return connect_stdin
    if scheme in ("http", "https"):
        return connect_hub if is_on_hub(url) else connect_http
    if not stores.serves(scheme):
        return stores.connect_gopen
    return connect_hub if scheme == "hf" else stores.connect_store
