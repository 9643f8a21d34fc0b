"""The `chat` stage."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any, Literal

import torch
from PIL import Image

from ...contracts.item import Item
from ...contracts.recipe import Recipe
from ...contracts.transform import StageContext, Transform
from ...core.errors import BadData, ConfigError, check_choice, check_int
from ...core.limits import DEFAULT_LIMITS, Limits
from ...core.members import AUDIO_FIELDS, TEXT_FIELDS, VIDEO_FIELDS, Need, fields_of, spellings
from ..image.finding import listed, picture_fields
from ..image.several import ENCODED
from ..records import Values
from .conversations import Conversation, conversation_in
from .processor import ChatProcessor, shape_only

IGNORED_LABEL = -100
PROMPT = "__prompt__"  # in a sample whose pixels are still to be made
_FEW_PICTURES = 4  # more could fill the memory before the sample is found too long


@dataclass(frozen=True, repr=False)
class Chat(Transform):
    """`pictures` are the fields that may hold them. `defers_pixels` is explained in `waiting`."""

    name = "chat"
    needs_samples = True
    engine: ChatProcessor = dataclasses.field(repr=False)
    processor: str
    length: int
    field: str | None = None
    train_on: Literal["assistant", "all"] = "assistant"
    pictures: tuple[Any, ...] = dataclasses.field(default=("images",), repr=False)
    limits: Limits = dataclasses.field(default=DEFAULT_LIMITS, repr=False)
    defers_pixels: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        check_int("length", self.length)
        check_choice("train_on", self.train_on, "assistant", "all")

    def needs(self) -> tuple[Need, ...]:
        return (Need((*spellings(self.field), "json") if self.field else TEXT_FIELDS),)

    def makes(self) -> tuple[str, ...]:
        return ("input_ids", "attention_mask", "labels", *self.engine.picture_fields)

    def settings(self) -> str:
        return f"{self!r} {self.engine.digest()}"

    @property
    def is_bulky(self) -> bool:
        return bool(self.engine.picture_fields) and not self.defers_pixels

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        if (conversation := conversation_in(value, self.field, self.limits)) is None:
            where = repr(self.field) if self.field else "messages, conversations or texts"
            raise BadData(
                f"the sample has no conversation in {where}; "
                f"{Values(value, self.limits).described()}"
            )
        engine, pictures = self.engine, self.pictures_in(value)
        conversation = conversation.with_pictures(len(pictures))
        engine.check_length(prompt := engine.prompt(conversation), self.length)
        self._check_all_is_shown(value, conversation, prompt)
        defers = self.defers_pixels and bool(pictures)
        if defers or len(pictures) > _FEW_PICTURES:
            given = self._if_it_fits(engine.tokens(prompt, pictures))
        if not defers:
            given = self._if_it_fits(engine.tensors(prompt, pictures))
        trained = engine.trained(conversation, prompt, given["input_ids"], self.train_on)
        given["labels"] = given["input_ids"].masked_fill(~trained, IGNORED_LABEL)
        if defers:
            given[PROMPT] = prompt
            if ENCODED in value:
                given[value[ENCODED].field] = list(map(shape_only, pictures))
        else:
            value.pop(ENCODED, None)
        return value | given

    def pictures_in(self, sample: dict[str, Any]) -> list[Any]:
        cells = (sample[name] for name in self.pictures if sample.get(name) is not None)
        pictures = listed(next(cells, None))
        if not self.engine.picture_fields:
            if pictures:
                raise BadData(f"it has pictures, and {self.processor} takes only text")
        elif not all(isinstance(each, torch.Tensor | Image.Image) for each in pictures) or (
            not pictures and self.pictures[0] not in sample and picture_fields(sample)
        ):
            raise ConfigError("its pictures are not decoded; put decode_images() before chat()")
        return pictures

    def _check_all_is_shown(self, sample: Any, conversation: Conversation, prompt: Any) -> None:
        """An answer to what the model is not shown would be trained all the same."""
        turns = conversation.turns
        for kind, members in (("video", VIDEO_FIELDS), ("audio", AUDIO_FIELDS)):
            if any(f"<{kind}>" in turn.words for turn in turns):
                named = (Values(sample, self.limits).get(x) for x in (kind, f"{kind}s"))
                if fields_of(sample, members) or any(map(listed, named)):
                    raise BadData(f"a turn can hold text and pictures, but not <{kind}>")
        if any("tool_calls" in turn.extras for turn in turns):
            bare = conversation._replace(turns=[turn._replace(extras={}) for turn in turns])
            if self.engine.prompt(bare) == prompt:
                raise BadData(f"it has tool_calls, which the template of {self.processor} ignores")

    def _if_it_fits(self, given: dict[str, Any]) -> dict[str, Any]:
        if (size := len(given["input_ids"])) > self.length:
            raise BadData(f"it has {size:,} tokens, more than length={self.length}")
        return given


def chats_of(recipe: Recipe) -> list[Chat]:
    """Those whose samples reach the recipe's end unbatched."""
    stages = itertools.takewhile(lambda stage: not stage.makes_batches, recipe.all_stages())
    return [stage for stage in stages if isinstance(stage, Chat)]


def picture_fields_of(recipe: Recipe) -> frozenset[str]:
    return frozenset(name for chat in chats_of(recipe) for name in chat.engine.picture_fields)
