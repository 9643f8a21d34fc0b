"""Captions from servers that speak chat completions."""

import base64
import dataclasses
import functools
import itertools
import json
from typing import Any, NamedTuple

from PIL import Image

from ....api.pipeline import Pipeline
from ....contracts.item import Item
from ....contracts.transform import StageContext, Transform
from ....core.errors import BadData, ConfigError, SampleError
from ....core.limits import Limits
from ....core.seeds import stable_hash
from ....io.text import parse_json
from ...bounded_image import encoded
from ..checks import Cut, Refusal
from ..escaping import for_any_model
from ..function import CaptionFunction
from ..options import ServerOptions
from ..prompts import Question
from ..reasoning import without_reasoning
from ..retry import RETRY_TEMPERATURE, Unparsed
from .client import Reply
from .pool import Refused, ServerPool

# vLLM and SGLang fill in what a request leaves out from the model's config, where a `top_k` of 1
# would make any temperature greedy. Other servers refuse these fields.
_UNRESTRICTED = {"top_k": -1, "top_p": 1.0}
_DEPTH_OF_A_ROW = 2  # in an output: the key's object, and the row
_DATA_URL = "data:image/jpeg;base64,"
_BEFORE_THE_IMAGE = f'{{"url": "{_DATA_URL}'.encode()


class ChatRequest(NamedTuple):
    """All of a request's body that is the same for each image."""

    options: ServerOptions

    def body(self, messages: list[Any], seed: int, again: bool) -> dict[str, Any]:
        fields = {"model": self.options.model, "messages": messages} | self._chosen(again)
        if fields["temperature"] != 0 and (
            "seed" not in fields or (again and fields["seed"] is not None)
        ):
            fields["seed"] = seed % (1 << 31)
        return {name: value for name, value in fields.items() if value is not None}

    def extras(self, again: bool) -> bytes:
        """What makes a temperature count, as JSON."""
        fields = self._chosen(again)
        extras = {name: value for name, value in _UNRESTRICTED.items() if name not in fields}
        return json.dumps(extras).encode() if extras and fields["temperature"] else b""

    def _chosen(self, again: bool) -> dict[str, Any]:
        fields: dict[str, Any] = {"max_tokens": self.options.max_new_tokens}
        fields["temperature"] = self.options.temperature
        fields |= {"top_p": self.options.top_p} if self.options.top_p < 1 else {}
        if self.options.schema is not None:
            schema = {"name": "caption", "schema": self.options.schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        fields |= self.options.request or {}
        if again and fields["temperature"] is not None:
            fields["temperature"] = max(fields["temperature"], RETRY_TEMPERATURE)
            fields |= {"top_k": _UNRESTRICTED["top_k"]} if fields.get("top_k") == 1 else {}
        return fields


class ServedCaptions(CaptionFunction):
    def __init__(self, options: ServerOptions, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._servers, self._request = ServerPool(options, self._limits), ChatRequest(options)

    def load(self) -> None:
        self._servers.open()

    def close(self) -> None:
        self._servers.close()

    def check(self) -> None:
        """Asks about a plain picture, so that a wrong model or key shows before outputs go."""
        assert self.prompts
        question = self.prompts.question(self.columns.names[0], "a picture", None, "")
        pictures = [_plain_picture()] * (self._request.options.frames or 1)
        body = self._body(pictures, question, 0, again=False)
        self._servers.open()
        try:
            self._servers.complete(body, lambda: body)
        except Refused as refusal:
            raise ConfigError(f"the server refuses even a plain picture: {refusal}") from None
        finally:
            self._servers.close()

    def batched(self, samples: Pipeline, size: int) -> Pipeline:
        return samples._then(_AsRequest(self))

    def ask(self, batch: dict[str, Any], name: str, attempt: int, places: list[int]) -> list[Any]:
        return [self._ask_one(batch, name, attempt, place) for place in places]

    def _ask_one(self, batch: dict[str, Any], name: str, attempt: int, place: int) -> Any:
        key, question = batch["__key__"][place], batch["questions"][place][name]
        seed = stable_hash(batch["__seed__"], key, name, attempt)
        images = image if isinstance(image := batch["image"][place], list) else [image]

        def body(images: list[bytes], question: Question) -> bytes:
            return self._body(images, question, seed, again=attempt > 0)

        def plain() -> bytes:
            values = dict.fromkeys(question.values, "a picture")
            # A server that takes too few frames is at fault, and not each video.
            pictures = [_plain_picture()] * min(len(images), self._request.options.frames or 1)
            return body(pictures, question._replace(values=values))

        sent, extras = body(images, question), self._request.extras(attempt > 0)
        try:
            return self._caption(self._servers.complete(sent, plain, extras))
        except Refused as refusal:
            return SampleError("", key, "server", str(refusal), "")

    def _body(self, images: list[bytes], question: Question, seed: int, again: bool) -> bytes:
        fields = self._request.body(self._messages(question, len(images)), seed, again)
        # Spliced in, since the JSON encoder is slow to scan it for escapes. No text can pass for
        # the mark, whose quotes would be escaped there.
        first, *rests = json.dumps(fields).encode().split(_BEFORE_THE_IMAGE, len(images))
        spliced = ((_BEFORE_THE_IMAGE, base64.b64encode(x), rest) for x, rest in zip(images, rests))
        return b"".join(itertools.chain([first], *spliced))

    def _messages(self, question: Question, images: int) -> list[dict[str, Any]]:
        assert self.prompts
        as_text = functools.partial(for_any_model, most_tokens=self.prompts.alt_tokens)
        prompt, system, _ = question.filled(as_text)
        # The image comes first, so that a server's prefix cache serves the next prompt about it.
        content = [
            *[{"type": "image_url", "image_url": {"url": _DATA_URL}}] * images,
            {"type": "text", "text": prompt},
        ]
        user = {"role": "user", "content": content}
        return [{"role": "system", "content": system}, user] if system else [user]

    def _caption(self, reply: Reply) -> Any:
        if self._request.options.schema is not None:
            return self._parsed(reply)
        text = without_reasoning(reply.text)
        return Refusal(text) if reply.is_refusal else Cut(text) if reply.is_cut else text

    def _parsed(self, reply: Reply) -> Any:
        """What a join could not read is not stored, since it would spoil its whole shard."""
        depth = max(1, min(self._limits.json_depth, Limits.json_depth) - _DEPTH_OF_A_ROW)
        limits = dataclasses.replace(self._limits, json_depth=depth)
        for text in (reply.text, without_reasoning(reply.text)):
            try:
                return parse_json(text.encode(), limits)
            except BadData as error:
                reason = f"{text[:100]!r}: {error}"
        if reply.is_cut:
            return Unparsed()
        raise Refused(f"the reply is not the JSON that the schema asks for: {reason}")


@dataclasses.dataclass(frozen=True, repr=False)
class _AsRequest(Transform):
    """Makes a batch of one. Those of `batch(1)` would each be handed between threads alone."""

    name = "prompt"
    function: CaptionFunction = dataclasses.field(repr=False)

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        return {name: [each] for name, each in self.function.request_for(value).items()}


@functools.cache
def _plain_picture() -> bytes:
    return encoded(Image.radial_gradient("L").convert("RGB"))
