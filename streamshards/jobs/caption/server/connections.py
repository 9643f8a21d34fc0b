"""The connections to one server: through the right proxy, and with a deadline for each reply."""

import http.client
import io
import ipaddress
import resource
import socket
import ssl
import time
from typing import Any

import requests
import urllib3

from ....core.errors import ConfigError, describe
from ....core.masking import mask

_CONNECT_SECONDS = 10.0
_MOST_IDLE = 4096  # a connection is made only when all others are in use
_OTHER_FILES = 64


def make_room_for(sockets: int) -> None:
    """The usual soft limit of 1,024 open files is below a large job's requests in flight."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = 1 << 20 if hard == resource.RLIM_INFINITY else hard
    if sockets + _OTHER_FILES > most:
        raise ConfigError(
            f"{sockets} requests in flight need more than this process's limit of {hard} open "
            "files. Lower --concurrency, or raise `ulimit -Hn`"
        )
    # The sockets of a server that has failed stay open while the others take its load.
    if 0 <= soft < (wanted := min(most, 4 * (sockets + _OTHER_FILES))):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def proxy_for(url: str) -> str | None:
    """By `https_proxy`, `no_proxy` and the like. A proxy's loopback is not ours."""
    host = (urllib3.util.parse_url(url).host or "").strip("[]").rstrip(".")
    try:
        address = ipaddress.ip_address(host)
        is_here = address.is_loopback or address.is_unspecified
    except ValueError:
        is_here = host.rpartition(".")[2] == "localhost"
    proxies = {} if is_here else requests.utils.get_environ_proxies(url)
    proxy = requests.utils.select_proxy(url, proxies)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def connections_to(url: str) -> urllib3.PoolManager:
    """All threads share them, so there are about as many as requests in flight."""
    adapter, proxy = requests.adapters.HTTPAdapter(pool_maxsize=_MOST_IDLE), proxy_for(url)
    try:
        manager: Any = adapter.proxy_manager_for(proxy) if proxy else adapter.poolmanager
    except ValueError as error:
        raise ConfigError(mask(f"the proxy {proxy} cannot be used: {describe(error)}")) from None
    if url.lower().startswith("https:"):  # else each connection would read the certificates
        manager.connection_pool_kw["ssl_context"] = ssl.create_default_context()
    manager.pool_classes_by_scheme = {
        scheme: type(pool.__name__, (pool,), {"ConnectionCls": _timed(pool.ConnectionCls)})
        for scheme, pool in manager.pool_classes_by_scheme.items()
    }
    return manager  # type: ignore[no-any-return]


def _timed(connection: Any) -> type:
    class Connection(connection):  # type: ignore[misc]
        response_class = _TimedResponse
        timeout: float

        def connect(self) -> None:
            """urllib3 would give the upload no more time than the connecting."""
            patience, self.timeout = self.timeout, min(self.timeout, _CONNECT_SECONDS)
            super().connect()
            self.sock.settimeout(patience)
            self.timeout = patience

    return Connection


class _TimedResponse(http.client.HTTPResponse):
    """The socket's time-out counts for all of it. Otherwise each byte would start it again."""

    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_UntilDeadline(self.fp.detach(), sock))


class _UntilDeadline(io.RawIOBase):
    def __init__(self, stream: Any, sock: socket.socket) -> None:
        self._stream, self._socket = stream, sock
        self._deadline = time.monotonic() + (sock.gettimeout() or 0)

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> Any:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self._socket.settimeout(left)
        return self._stream.readinto(target)

    def close(self) -> None:
        self._stream.close()
        super().close()
