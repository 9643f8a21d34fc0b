"""A processor or a tokenizer of transformers, as `chat` uses it."""

import copy
import itertools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...core.digests import digest_of
from ...core.errors import BadData, ConfigError, describe
from ...io.text import mend_surrogates
from ..text.control_strings import ControlStrings
from . import labels
from .conversations import PICTURE, Conversation, Turn

_STAND_IN = "\ue000\ue001"
_LONGEST_TOKEN = 256  # characters


def is_per_token(field: Any) -> bool:
    """Among the fields that `chat` sets."""
    return field in ("input_ids", "attention_mask", "labels") or is_token_types(field)


def is_token_types(field: Any) -> bool:
    return str(field).endswith("token_type_ids")


class ChatProcessor:
    """A private copy. No call changes its settings, so threads can share it."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor = _own(processor)
        self._tokenizer = tokenizer = getattr(processor, "tokenizer", processor)
        if not getattr(tokenizer, "is_fast", False):
            raise ConfigError(
                "chat() takes a name, or a processor or a fast tokenizer of transformers, not a "
                f"{type(processor).__name__}"
            )
        self.name: str = tokenizer.name_or_path or type(processor).__name__
        processor.chat_template = processor.chat_template or tokenizer.chat_template
        if not processor.chat_template:
            raise ConfigError(f"{self.name} has no chat template; set its chat_template")
        self.pad_id: int = next(
            each for each in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if each is not None
        )
        names = processor.model_input_names if hasattr(processor, "image_processor") else ()
        self.picture_fields = tuple(name for name in names if not is_per_token(name))
        self._placeholder = str(getattr(processor, "image_token", ""))
        self._controls = ControlStrings(processor)
        self._check_template()
        self._plain_tokens("")  # which turns off any padding and truncation that were set

    def digest(self) -> str:
        parts = self._processor.chat_template, self._tokenizer.backend_tokenizer.to_str()
        return digest_of([*parts, self._processor.to_json_string() if self.picture_fields else ""])

    def prompt(self, conversation: Conversation) -> str:
        messages = [self._message(turn) for turn in conversation.turns]
        tools = {"tools": self._spaced_out(conversation.tools)} if conversation.tools else {}
        return str(self._processor.apply_chat_template(messages, tokenize=False, **tools))

    def tensors(self, prompt: str, pictures: list[Any], **options: Any) -> dict[str, Any]:
        """What the processor gives, with no batch axis on the tokens."""
        options |= {"images": [pictures]} if pictures else {}
        given = self._processor(text=[prompt], return_tensors="pt", **self._how(prompt), **options)
        return {name: value[0] if is_per_token(name) else value for name, value in given.items()}

    def tokens(self, prompt: str, pictures: list[Any]) -> dict[str, Any]:
        """`tensors`, in a tenth of the time, where those of the pictures have only their shapes."""
        try:
            shapes, nearest = list(map(shape_only, pictures)), Image.Resampling.NEAREST
            given = self.tensors(prompt, shapes, resample=nearest)
        except Exception:  # some processors look at the pixels
            given = self.tensors(prompt, pictures)
        return {name: x if is_per_token(name) else shape_only(x) for name, x in given.items()}

    def check_length(self, prompt: str, length: int) -> None:
        """Before any work on a text that is far too long."""
        if len(prompt) > _LONGEST_TOKEN * length:
            raise BadData(f"it has {len(prompt):,} characters, far more than length={length} holds")

    def trained(
        self, conversation: Conversation, prompt: str, ids: torch.Tensor, train_on: str
    ) -> torch.Tensor:
        """Which of the processor's `ids` for the prompt are labels."""
        plain = self._plain_tokens(prompt)
        answers = [turn for turn in conversation.turns if turn.role == "assistant"]
        chosen = np.full(len(plain["input_ids"]), train_on == "all")
        if train_on != "all" or not all(turn.has_weight for turn in answers):
            short = Turn("assistant", [_STAND_IN])
            turns = [short if turn.role == short.role else turn for turn in conversation.turns]
            frames = self.prompt(conversation._replace(turns=turns)).split(_STAND_IN)
            words = [self._controls.spaced_out(turn.words) for turn in answers]
            spans = labels.assistant_spans(prompt, frames, words, self._controls.pattern)
            starts, ends = np.array(plain["offset_mapping"]).reshape(-1, 2).T
            for (start, end), turn in zip(spans, answers):
                chosen[(ends > start) & (starts < end)] = turn.has_weight
        has_pictures = any(PICTURE in turn.parts for turn in conversation.turns)
        place = self._tokenizer.convert_tokens_to_ids(self._placeholder) if has_pictures else None
        return torch.from_numpy(
            labels.carried_over(chosen, plain["input_ids"], ids.tolist(), place)
        )

    def _check_template(self) -> None:
        """Settles whether it takes a message's content as a list of parts, or as a string."""
        probe = Conversation([Turn("user", ["a"]), Turn("assistant", [_STAND_IN])])
        is_processor, failure = self._processor is not self._tokenizer, ""
        for self._takes_parts in (is_processor, not is_processor):
            try:
                if _STAND_IN in self.prompt(probe):  # the `repr` of a list would escape it
                    return
            except Exception as error:
                failure = f": {describe(error)}"
        raise ConfigError(f"the chat template of {self.name} does not write a plain chat{failure}")

    def _message(self, turn: Turn) -> dict[str, Any]:
        parts = [
            part and self._controls.spaced_out(part, before=_text_after(turn.parts, number))
            for number, part in enumerate(turn.parts, 1)
        ]
        content: Any = "".join(self._placeholder if part is PICTURE else part for part in parts)
        if self._takes_parts:
            content = [
                {"type": "image"} if part is PICTURE else {"type": "text", "text": part}
                for part in parts or [""]
            ]
        return {"role": turn.role, "content": content, **self._spaced_out(turn.extras)}

    def _spaced_out(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._spaced_out(key): self._spaced_out(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._spaced_out, value))
        is_text = isinstance(value, str)
        return self._controls.spaced_out(mend_surrogates(value)) if is_text else value

    def _plain_tokens(self, prompt: str) -> Any:
        how = self._how(prompt)
        return self._tokenizer(prompt, return_offsets_mapping=True, **how)

    def _how(self, prompt: str) -> dict[str, Any]:
        """As `apply_chat_template` tokenizes."""
        bos = self._tokenizer.bos_token
        adds = self._processor is not self._tokenizer and not (bos and prompt.startswith(bos))
        return {"add_special_tokens": adds, "padding": False, "truncation": False, "verbose": False}


def shape_only(value: Any) -> Any:
    """A tensor that takes no memory."""
    return value.to("meta") if isinstance(value, torch.Tensor) else value


def _text_after(parts: list[str | None], start: int) -> str:
    """Up to the next picture. A template may join these parts with nothing between them."""
    return "".join(filter(None, itertools.takewhile(bool, parts[start : start + _LONGEST_TOKEN])))


def _own(processor: Any) -> Any:
    if not isinstance(processor, str | os.PathLike):
        return copy.deepcopy(processor)
    from transformers import AutoProcessor  # takes seconds to import

    try:
        return AutoProcessor.from_pretrained(processor)
    except Exception as error:
        raise ConfigError(f"cannot load the processor {processor!r}: {describe(error)}") from error
