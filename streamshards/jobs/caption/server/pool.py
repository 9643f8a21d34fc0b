"""Spreads requests over servers, retries them, and tells a bad sample from a bad server."""

import logging
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from ....core.concurrency import Cancelled, CancelScope
from ....core.errors import ConfigError, StreamShardsError
from ....core.limits import Limits
from ....core.masking import mask
from ..options import ServerOptions
from .client import ChatClient, Reply, RequestFault
from .connections import make_room_for

log = logging.getLogger("streamshards")
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 8.0
_FIRST_REST, _LONGEST_REST = 1.0, 30.0
_FAILURES_TO_REST = 3
_STRIKES, _STRIKES_OF_A_TIMEOUT = 7, 4
_BUSY = (408, 429, 503, "unreachable")  # which says nothing about the sample
_INVALID = (400, 413, 415, 422)
_OF_A_SAMPLE = (*_INVALID, 403, 451)  # with those of moderation
_SECONDS_BETWEEN_LOGS = 30.0


class Refused(Exception):
    """A sample that a server will not caption, although it captions others."""


@dataclass
class _Server:
    url: str
    in_flight: int = 0
    sent: int = 0
    failures: int = 0  # in a row
    rests_until: float = 0.0
    asked_to_wait_until: float = 0.0
    logged_at: float = -_SECONDS_BETWEEN_LOGS
    takes_extras: bool = True
    refusal: StreamShardsError | None = None  # of every request, when it was last asked


class ServerPool:
    """The job stops once no server has given a reply for `server_wait` seconds of failures."""

    def __init__(self, options: ServerOptions, limits: Limits) -> None:
        urls = [options.server] if isinstance(options.server, str) else list(options.server)
        if not urls:
            raise ConfigError("server must name one or more URLs")
        self._servers = [_Server(url) for url in dict.fromkeys(map(_base_url, urls))]
        self._options, self._limits, self._patience = options, limits, options.server_wait
        self._client: ChatClient | None = None
        self._failing_since: float | None = None

    def open(self) -> None:
        make_room_for(self._options.concurrency + len(urls := [each.url for each in self._servers]))
        self._client = ChatClient(
            urls, self._options.api_key_env, self._options.request_timeout, self._limits
        )
        self._lock, self._scope, self._jitter = threading.Lock(), CancelScope(), random.Random()

    def close(self) -> None:
        if self._client:
            self._scope.cancel()
            self._client.close()
            self._client = None

    def __getstate__(self) -> dict[str, Any]:
        """For Ray, which may be given servers that were opened for a check."""
        return vars(self) | dict.fromkeys(("_client", "_lock", "_scope"))

    def complete(self, body: bytes, plain: Callable[[], bytes], extras: bytes = b"") -> Reply:
        """`plain` makes the same request with a plain picture, which a sound server answers.

        `extras` is a JSON object of more fields, for the servers that do not refuse them.
        """
        strikes, backoff, is_last_try = 0, _FIRST_BACKOFF, False
        server = None
        while True:
            server = self._pick(avoid=server)
            fault = self._send_with(extras, server, body)
            if isinstance(fault, Reply):
                return fault
            if _is_refusal(fault) and fault.kind not in _OF_A_SAMPLE:
                self._leave_out(server, fault)
                continue
            if fault.kind not in _BUSY:
                if is_last_try:
                    raise Refused(str(fault))
                strikes += _STRIKES_OF_A_TIMEOUT if fault.kind == "timeout" else 1
                if fault.kind in _OF_A_SAMPLE or strikes >= _STRIKES or self._is_overdue():
                    control = self._send(self._pick(only=server), plain())
                    if isinstance(control, Reply) and fault.kind in _INVALID:
                        raise Refused(str(fault))
                    if isinstance(control, Reply):
                        # The server may only just have come back.
                        is_last_try, server = True, None
                        continue
                    strikes = 0
                    if _is_refusal(control):
                        self._leave_out(server, control)
                        continue
            has_another = self._has_another(server)
            if not has_another and self._is_overdue(fault.retry_after * (len(self._servers) == 1)):
                what = f"gives no caption, and --server-wait is {self._patience:g} s"
                raise _stop(server, what, fault)
            wait = max(
                min(fault.retry_after, self._patience), backoff * self._jitter.uniform(0.5, 1)
            )
            self._scope.sleep(0 if has_another else wait)
            backoff = min(2 * backoff, _LONGEST_BACKOFF)

    def _pick(self, avoid: _Server | None = None, only: _Server | None = None) -> _Server:
        """The least busy of those that do not rest."""
        self._scope.check()
        now = time.monotonic()
        with self._lock:
            server = only or min(
                self._servers,
                key=lambda each: (
                    each.refusal is not None and each.rests_until > now,
                    max(each.rests_until, now),
                    each is avoid,
                    each.in_flight,
                    each.sent,
                ),
            )
            server.in_flight += 1
            server.sent += 1
            # One request at a time finds out if it is back.
            if server.failures >= _FAILURES_TO_REST:
                server.rests_until = max(server.rests_until, now + _rest(server))
        return server

    def _send_with(self, extras: bytes, server: _Server, body: bytes) -> Reply | RequestFault:
        if not (extras and server.takes_extras):
            return self._send(server, body)
        answer = self._send(server, b"%b, %b" % (body[:-1], extras[1:]))
        if isinstance(answer, RequestFault) and answer.kind in _INVALID:
            answer = self._send(self._pick(only=server), body)
            if isinstance(answer, Reply):
                server.takes_extras = False
        return answer

    def _send(self, server: _Server, body: bytes) -> Reply | RequestFault:
        try:
            if (client := self._client) is None:
                raise Cancelled
            reply = client.send(server.url, body)
        except RequestFault as fault:
            self._note_fault(server, fault)
            return fault
        finally:
            with self._lock:
                server.in_flight -= 1
        server.failures, server.refusal, self._failing_since = 0, None, None
        server.rests_until = min(server.rests_until, server.asked_to_wait_until)
        return reply

    def _note_fault(self, server: _Server, fault: RequestFault) -> None:
        self._scope.check()
        if _is_refusal(fault):
            return
        now = time.monotonic()
        with self._lock:
            self._failing_since = self._failing_since or now
            server.failures += 1
            server.asked_to_wait_until = now + min(fault.retry_after, self._patience)
            rest = _rest(server) if server.failures >= _FAILURES_TO_REST else 0.0
            server.rests_until = max(server.asked_to_wait_until, now + rest)
            if rest and now - server.logged_at >= _SECONDS_BETWEEN_LOGS:
                server.logged_at = now
                log.warning("%s fails (%s); trying again", mask(server.url), fault)

    def _leave_out(self, server: _Server, fault: RequestFault) -> None:
        """For a server that refuses every request. The job stops once all of them do."""
        error = _stop(server, "refuses every request, even with a plain picture", fault)
        if fault.kind not in _INVALID:
            advice = "the API key" if fault.kind in (401, 403) else "the model's name and the URL"
            error = ConfigError(f"{mask(server.url)} answers: {fault}. Check {advice}")
        with self._lock:
            is_news, server.refusal = server.refusal is None, error
            server.failures = max(server.failures, _FAILURES_TO_REST)
            server.rests_until = time.monotonic() + _LONGEST_REST
            if all(each.refusal for each in self._servers):
                raise error
        if is_news:
            log.warning("%s refuses every request (%s); leaving it out", mask(server.url), fault)

    def _has_another(self, server: _Server) -> bool:
        now = time.monotonic()
        others = (each for each in self._servers if each is not server)
        return any(not each.failures and each.rests_until <= now for each in others)

    def _is_overdue(self, after: float = 0.0) -> bool:
        since = self._failing_since
        return since is not None and time.monotonic() + after - since > self._patience


def _is_refusal(fault: RequestFault) -> bool:
    return isinstance(fault.kind, int) and fault.kind < 500 and fault.kind not in _BUSY


def _rest(server: _Server) -> float:
    return min(_LONGEST_REST, _FIRST_REST * (server.failures - _FAILURES_TO_REST + 1))


def _stop(server: _Server, what: str, fault: RequestFault) -> StreamShardsError:
    wait = f" It asks for a wait of {fault.retry_after:.0f} s." if fault.retry_after else ""
    return StreamShardsError(f"{mask(server.url)} {what}: {fault}.{wait} Finished work is kept")


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except (ValueError, AttributeError):
        is_sound = False
    if not is_sound or parts.query or parts.fragment:
        raise ConfigError(f"a server is named as in http://127.0.0.1:8000/v1, not {mask(str(url))}")
    base = url.rstrip("/").removesuffix("/chat/completions")
    return base if urlsplit(base).path else f"{base}/v1"
