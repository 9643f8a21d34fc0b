"""One request to one server."""

import http.client
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ....core.errors import BadData, ConfigError, StreamShardsError, describe, is_local_fault
from ....core.limits import DEFAULT_LIMITS, Limits
from ....core.masking import mask, printable
from ....io.remote.http_answers import seconds_to_wait
from ....io.text import mend_surrogates, parse_json
from ....version import __version__
from .connections import Endpoint, Unreachable, proxy_for

KEY_VARIABLE = "OPENAI_API_KEY"
_ACCOUNT = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
_LONGEST_MESSAGE = 500
_NATURAL_ENDINGS = {"", "stop", "eos", "eos_token", "stop_sequence", "end_turn", "complete"}
_FILTERED = re.compile("filter|safety|refus|recitation|prohibit|block|sensitive|guardrail")


class Reply(NamedTuple):
    """`is_cut` unless the model itself is known to have ended it."""

    text: str
    is_cut: bool
    is_refusal: bool


class RequestFault(Exception):
    """`kind` is a status code, or "unreachable", "timeout" or "cut"."""

    def __init__(self, kind: int | str, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.kind, self.retry_after = kind, retry_after


class ChatClient:
    def __init__(
        self,
        urls: Iterable[str],
        key_variable: str | None,
        timeout: float,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        self._key = os.environ.get(key_variable or KEY_VARIABLE, "").strip()
        if key_variable and not self._key:
            raise ConfigError("the variable that --api-key-env names is not set")
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError("the API key holds a line break, or a character that is not ASCII")
        headers = {name: os.environ[each] for name, each in _ACCOUNT.items() if each in os.environ}
        headers |= {"Content-Type": "application/json", "User-Agent": f"streamshards/{__version__}"}
        headers["Authorization"] = f"Bearer {self._key or 'none'}"
        self._limits = limits
        self._endpoints = {
            url: Endpoint(f"{url}/chat/completions", headers, timeout, limits) for url in urls
        }

    def send(self, url: str, body: bytes) -> Reply:
        try:
            status, headers, data = self._endpoints[url].request(body)
        except (Unreachable, OSError, http.client.HTTPException, BadData) as error:
            raise self._failure(error, url) from None
        if status >= 300:
            wait = max(0.0, seconds_to_wait(headers.get("Retry-After", "")))
            message = f"{status} {self._message_in(data)}"
            raise self._fault(status, message, url, wait)
        try:
            return _reply_in(parse_json(data, self._limits))
        except (BadData, ValueError, LookupError, TypeError, AttributeError):
            message = f"the reply is cut, or is no chat completion: {data.decode(errors='replace')}"
            raise self._fault("cut", message, url) from None

    def close(self) -> None:
        for endpoint in self._endpoints.values():
            endpoint.close()

    def _failure(self, error: Exception, url: str) -> Exception:
        if is_local_fault(error):
            return StreamShardsError(f"this machine cannot send a request: {describe(error)}")
        if isinstance(error, Unreachable):
            return self._fault("unreachable", str(error), url)
        if isinstance(error, TimeoutError):
            return self._fault("timeout", "no whole reply within --request-timeout", url)
        return self._fault("cut", f"the reply is not read: {describe(error)}", url)

    def _message_in(self, data: bytes) -> str:
        try:
            body = parse_json(data, self._limits)
        except BadData:
            return data.decode(errors="replace")
        for name in ("error", "message", "detail"):
            body = body.get(name) or body if isinstance(body, dict) else body
        return str(body)

    def _fault(self, kind: int | str, text: str, url: str, wait: float = 0.0) -> RequestFault:
        """Servers echo the key, and whole requests."""
        text = text.replace(self._key, "***") if self._key else text
        text = printable(mask(" ".join(text[: 4 * _LONGEST_MESSAGE].split()), url))
        via = f" (through the proxy {mask(proxy)})" if (proxy := proxy_for(url)) else ""
        return RequestFault(kind, text[:_LONGEST_MESSAGE] + via, wait)


def _reply_in(completion: Any) -> Reply:
    choice = completion["choices"][0]
    message, ending = choice["message"], (choice.get("finish_reason") or "").lower()
    if ending in ("abort", "error"):  # of SGLang and vLLM, when they drop a request
        raise ValueError(ending)
    text = message.get("content") or message.get("refusal") or ""
    if isinstance(text, list):  # in parts, of which some may be reasoning
        text = "".join(part["text"] for part in text if part.get("type") == "text")
    is_refusal = bool(message.get("refusal") or _FILTERED.search(ending))
    is_cut = not is_refusal and ending not in _NATURAL_ENDINGS
    return Reply(mend_surrogates(text.strip()), is_cut, is_refusal)
