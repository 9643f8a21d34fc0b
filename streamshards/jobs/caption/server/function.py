"""Captions from servers that speak chat completions."""

import base64
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from ....core.errors import ConfigError, SampleError
from ....core.seeds import stable_hash
from ...bounded_image import encoded
from ..checks import Cut, Refusal
from ..escaping import for_any_model
from ..function import CaptionFunction
from ..local.captioner import generation_options
from ..prompts import Question
from ..retry import RETRY_TEMPERATURE, Unparsed
from .client import Reply
from .pool import Refused, ServerPool

_SET_BY_THE_JOB = ("model", "messages", "stream", "n")
_DATA_URL = "data:image/jpeg;base64,"
_BEFORE_THE_IMAGE = f'{{"url": "{_DATA_URL}'.encode()


@dataclass
class ChatRequest:
    """All of a request's body that is the same for each image."""

    model: str
    max_new_tokens: int = 512
    temperature: float = 0.0
    top_p: float = 1.0
    request: Mapping[str, Any] | None = None
    schema: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        generation_options(self.max_new_tokens, self.temperature, self.top_p)
        for name in ("request", "schema"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise ConfigError(f"{name} must be a JSON object, not {getattr(self, name)!r}")
        if taken := [name for name in _SET_BY_THE_JOB if name in (self.request or ())]:
            raise ConfigError(f"request cannot set {', '.join(taken)}, which the job sets itself")

    def body(self, messages: list[Any], seed: int, again: bool) -> dict[str, Any]:
        body = {"max_tokens": self.max_new_tokens, "temperature": self.temperature}
        body |= {"top_p": self.top_p} if self.top_p < 1 else {}
        fields: dict[str, Any] = {"model": self.model, "messages": messages, **body}
        if self.schema is not None:
            schema = {"name": "caption", "schema": self.schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        fields |= self.request or {}
        if again and fields["temperature"] is not None:
            fields["temperature"] = max(fields["temperature"], RETRY_TEMPERATURE)
        if fields["temperature"] != 0 and (
            "seed" not in fields or (again and fields["seed"] is not None)
        ):
            fields["seed"] = seed % (1 << 31)
        return {name: value for name, value in fields.items() if value is not None}


class ServedCaptions(CaptionFunction):
    uses_gpu = False

    def __init__(self, servers: ServerPool, request: ChatRequest, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._servers, self._request = servers, request
        self.load, self.close = servers.open, servers.close

    def check(self) -> None:
        """Asks about a plain picture, so that a wrong model or key shows before outputs go."""
        assert self.prompts
        question = self.prompts.question(self.columns.names[0], "a picture", None, "")
        body = self._body(_plain_picture(), question, 0, again=False)
        self._servers.open()
        try:
            self._servers.complete(body, lambda: body)
        except Refused as refusal:
            raise ConfigError(f"the server refuses even a plain picture: {refusal}") from None
        finally:
            self._servers.close()

    def ask(self, batch: dict[str, Any], name: str, attempt: int, places: list[int]) -> list[Any]:
        return [self._ask_one(batch, name, attempt, place) for place in places]

    def _ask_one(self, batch: dict[str, Any], name: str, attempt: int, place: int) -> Any:
        key, question = batch["__key__"][place], batch["questions"][name][place]
        seed = stable_hash(batch["__seed__"], key, name, attempt)

        def body(image: bytes, question: Question) -> bytes:
            return self._body(image, question, seed, again=attempt > 0)

        def plain() -> bytes:
            values = dict.fromkeys(question.values, "a picture")
            return body(_plain_picture(), question._replace(values=values))

        try:
            return self._caption(
                self._servers.complete(body(batch["image"][place], question), plain)
            )
        except Refused as refusal:
            return SampleError("", key, "server", str(refusal), "")

    def _body(self, image: bytes, question: Question, seed: int, again: bool) -> bytes:
        fields = self._request.body(self._messages(question), seed, again)
        # Spliced in, since the JSON encoder is slow to scan it for escapes. No text can pass for
        # the mark, whose quotes would be escaped there.
        before, mark, after = json.dumps(fields).encode().partition(_BEFORE_THE_IMAGE)
        return b"".join((before, mark, base64.b64encode(image), after))

    def _messages(self, question: Question) -> list[dict[str, Any]]:
        assert self.prompts
        as_text = functools.partial(for_any_model, most_tokens=self.prompts.alt_tokens)
        prompt, system, _ = question.filled(as_text)
        # The image comes first, so that a server's prefix cache serves the next prompt about it.
        content = [
            {"type": "image_url", "image_url": {"url": _DATA_URL}},
            {"type": "text", "text": prompt},
        ]
        user = {"role": "user", "content": content}
        return [{"role": "system", "content": system}, user] if system else [user]

    def _caption(self, reply: Reply) -> Any:
        is_cut = reply.finish_reason == "length"
        if reply.is_refusal and self._request.schema is None:
            return Refusal(reply.text)
        if self._request.schema is None:
            return Cut(reply.text) if is_cut else reply.text
        try:
            return json.loads(reply.text)
        except (ValueError, RecursionError):
            if is_cut:
                return Unparsed()
            raise Refused(
                f"the reply is not the JSON that the schema asks for: {reply.text[:100]!r}"
            ) from None


@functools.cache
def _plain_picture() -> bytes:
    return encoded(Image.radial_gradient("L").convert("RGB"))
