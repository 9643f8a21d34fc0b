"""The connections to one server: through the right proxy, and with a deadline for each reply."""

import collections
import contextlib
import http.client
import io
import ipaddress
import resource
import socket
import ssl
import time
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

import requests
import urllib3

from ....core.errors import BadData, ConfigError, describe
from ....core.limits import Limits
from ....core.masking import mask

_CONNECT_SECONDS, _MOST_REDIRECTS, _OTHER_FILES = 10.0, 5, 64
_SLACK_SECONDS = 0.01  # setting a socket's time-out gives up the GIL, so it is not done in vain


class Unreachable(Exception):
    """No connection was made."""


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    data: bytes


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
    host = (urlsplit(url).hostname or "").rstrip(".")
    try:
        address = ipaddress.ip_address(host)
        is_here = address.is_loopback or address.is_unspecified
    except ValueError:
        is_here = host.rpartition(".")[2] == "localhost"
    proxies = {} if is_here else requests.utils.get_environ_proxies(url)
    proxy = requests.utils.select_proxy(url, proxies)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


class Endpoint:
    """All threads share its connections, so there are no more than requests in flight.

    They are those of `http.client`, since urllib3's pool takes twice as long under the GIL.
    """

    def __init__(self, url: str, headers: dict[str, str], timeout: float, limits: Limits) -> None:
        self._url, self._timeout, self._limits = urlsplit(url), timeout, limits
        self._headers = headers | _login("Authorization", url)
        self._idle: collections.deque[http.client.HTTPConnection] = collections.deque()
        self._trust = ssl.create_default_context() if self._url.scheme == "https" else None
        self._host = self._url.netloc.rpartition("@")[2]
        self._target = quote(self._url._replace(scheme="", netloc="").geturl(), "%/?=&:@+,;")
        self._proxy = proxy_for(url)
        if self._proxy and not self._proxy.startswith("http://"):
            raise ConfigError(f"a proxy must start with http://, and {mask(self._proxy)} does not")
        if self._proxy and not self._trust:
            self._target = f"http://{self._host}{self._target}"
            self._headers |= _login("Proxy-Authorization", self._proxy)

    def request(self, body: bytes | None, redirects: int = _MOST_REDIRECTS) -> Response:
        """Posts the body, or with None gets."""
        response = self._exchange(body)
        location = response.status in (301, 302, 303, 307, 308) and response.headers["Location"]
        if not (location and redirects):
            return response
        url, headers = urljoin(self._url.geturl(), location), dict(self._headers)
        headers.pop("Proxy-Authorization", None)
        if urlsplit(url).netloc != self._url.netloc or (self._trust and url.startswith("http:")):
            headers.pop("Authorization", None)
        with contextlib.closing(Endpoint(url, headers, self._timeout, self._limits)) as other:
            return other.request(None if response.status == 303 else body, redirects - 1)

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _exchange(self, body: bytes | None) -> Response:
        # None is idle, or the server has hung up on it meanwhile.
        with contextlib.suppress(IndexError, ConnectionError, ssl.SSLEOFError):
            return self._over(self._idle.pop(), body)
        return self._over(self._connected(), body)

    def _over(self, connection: http.client.HTTPConnection, body: bytes | None) -> Response:
        with contextlib.ExitStack() as unless_reused:
            unless_reused.callback(connection.close)
            if connection.sock.gettimeout() != self._timeout:
                connection.sock.settimeout(self._timeout)
            # A server may refuse a body before its end, and say why.
            with contextlib.suppress(ConnectionError):
                connection.request("POST" if body else "GET", self._target, body, self._headers)
            with connection.getresponse() as response:
                data = response.read(self._limits.text_bytes + 1)
                if len(data) > self._limits.text_bytes:
                    raise BadData(self._limits.refusal("text_bytes", "it has more bytes"))
                is_reusable = response.isclosed() and not (response.will_close or response.length)
            if is_reusable:
                unless_reused.pop_all()
                self._idle.append(connection)
        return Response(response.status, response.headers, data)

    def _connected(self) -> http.client.HTTPConnection:
        patience, address = min(self._timeout, _CONNECT_SECONDS), self._host
        if self._proxy:
            proxy = urlsplit(self._proxy)
            address = proxy.netloc.rpartition("@")[2] + ("" if proxy.port else ":80")
        connection = (
            http.client.HTTPSConnection(address, timeout=patience, context=self._trust)
            if self._trust
            else http.client.HTTPConnection(address, timeout=patience)
        )
        if self._proxy and self._trust:
            connection.set_tunnel(self._host, headers=_login("Proxy-Authorization", self._proxy))
        try:
            connection.connect()
        except OSError as error:
            connection.close()
            raise Unreachable(describe(error)) from error
        connection.response_class = _TimedResponse
        return connection


def _login(header: str, url: str) -> dict[str, str]:
    if not (user := urlsplit(url).netloc.rpartition("@")[0]):
        return {}
    return {header: urllib3.make_headers(basic_auth=unquote(user))["authorization"]}


class _TimedResponse(http.client.HTTPResponse):
    """The socket's time-out counts for all of it. Otherwise each byte would start it again."""

    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_UntilDeadline(self.fp.detach(), sock))

    def begin(self) -> None:
        """Passes over all answers like 102 Processing, and not only over 100."""
        super().begin()
        while self.status < 200:
            self.headers = None  # type: ignore[assignment]
            super().begin()


class _UntilDeadline(io.RawIOBase):
    def __init__(self, stream: Any, sock: socket.socket) -> None:
        self._stream, self._socket = stream, sock
        self._deadline = time.monotonic() + (sock.gettimeout() or 0)

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> Any:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        if left < (self._socket.gettimeout() or 0) - _SLACK_SECONDS:
            self._socket.settimeout(left)
        return self._stream.readinto(target)

    def close(self) -> None:
        self._stream.close()
        super().close()
