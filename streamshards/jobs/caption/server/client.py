"""One request to one server, through OpenAI's client."""

import json
import os
import threading
from typing import Any, NamedTuple

from ....core.errors import ConfigError, describe, import_extra
from ....core.masking import mask, printable
from ....io.remote.http_answers import seconds_to_wait

KEY_VARIABLE = "OPENAI_API_KEY"
_CONNECT_SECONDS = 10.0
_LONGEST_MESSAGE = 500


class Reply(NamedTuple):
    text: str
    finish_reason: str | None
    is_refusal: bool


class RequestFault(Exception):
    """`kind` is a status code, or "unreachable", "timeout" or "cut"."""

    def __init__(self, kind: int | str, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.kind, self.retry_after = kind, retry_after


class ChatClient:
    """Each thread has a connection of its own, since a shared pool slows down as it grows."""

    def __init__(self, key_variable: str | None, timeout: float) -> None:
        self._openai, self._http = (import_extra(name, "server") for name in ("openai", "httpx2"))
        self._key = os.environ.get(key_variable or KEY_VARIABLE, "").strip()
        if key_variable and not self._key:
            raise ConfigError("the variable that --api-key-env names is not set")
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError("the API key holds a line break, or a character that is not ASCII")
        self._timeout = self._http.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS))
        self._trust = self._http.create_ssl_context()  # slow to make, so it is shared
        self._clients: dict[tuple[int, str], Any] = {}

    def send(self, url: str, body: bytes) -> Reply:
        openai, http = self._openai, self._http
        try:
            response = self._client(url).post(
                "/chat/completions", content=body, cast_to=http.Response
            )
        except openai.APIStatusError as error:
            message = f"{error.status_code} {_message_of(error.body)}"
            wait = max(0.0, seconds_to_wait(error.response.headers.get("retry-after", "")))
            raise RequestFault(error.status_code, self._shown(message, url), wait) from None
        except openai.APIConnectionError as error:
            cause = error.__cause__ or error
            kind = "timeout" if isinstance(error, openai.APITimeoutError) else "cut"
            if isinstance(cause, http.ConnectError | http.ConnectTimeout):
                kind = "unreachable"
            raise RequestFault(kind, self._shown(describe(cause), url)) from None
        try:
            return _reply_in(json.loads(response.content))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            message = f"the reply is cut, or is no chat completion: {response.text}"
            raise RequestFault("cut", self._shown(message, url)) from None

    def close(self) -> None:
        for client in list(self._clients.values()):
            client.close()

    def _client(self, url: str) -> Any:
        if (place := (threading.get_ident(), url)) not in self._clients:
            self._clients[place] = self._openai.OpenAI(
                base_url=url,
                api_key=self._key or "none",
                timeout=self._timeout,
                max_retries=0,  # a retry may have to go to another server
                http_client=self._openai.DefaultHttpxClient(verify=self._trust),
            )
        return self._clients[place]

    def _shown(self, text: str, url: str) -> str:
        """Servers echo the key, and whole requests."""
        text = text.replace(self._key, "***") if self._key else text
        return printable(mask(" ".join(text[: 4 * _LONGEST_MESSAGE].split()), url))[
            :_LONGEST_MESSAGE
        ]


def _reply_in(completion: Any) -> Reply:
    choice = completion["choices"][0]
    message, ending = choice["message"], choice.get("finish_reason")
    if ending in ("abort", "error"):  # of SGLang and vLLM, when they drop a request
        raise ValueError(ending)
    is_refusal = bool(message.get("refusal")) or ending == "content_filter"
    return Reply(
        (message.get("content") or message.get("refusal") or "").strip(), ending, is_refusal
    )


def _message_of(body: Any) -> str:
    if isinstance(body, dict):
        return str(body.get("message") or body.get("detail") or body)
    return str(body or "")
