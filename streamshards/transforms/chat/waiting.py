"""Keeps the pixels of conversations out of the stages in which many samples wait.

A processor may make 68 MB of one picture. So right before such a stage, `chat` makes only the
tokens, and the sample keeps its pictures encoded. The pixels are made once it leaves. Where a
user's stage stands between and could look at them, the waiting samples are bounded in bytes.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...contracts.item import Item
from ...contracts.recipe import Stage
from ...contracts.transform import StageContext, Transform
from ...core.errors import BadData
from ..batching.stacking import Group
from ..image.several import ENCODED, DecodeImages, decoded_apart
from .processor import is_per_token
from .stage import PROMPT, Chat

MOST_BYTES = 1 << 30


def with_pixels_deferred(before: list[Stage]) -> tuple[list[Stage], "MakePixels"]:
    """The stages before one that holds samples, and the one to put after it."""
    if not before or not isinstance(chat := before[-1], Chat):
        return before, MakePixels()
    stages = [*before[:-1], dataclasses.replace(chat, defers_pixels=True)]
    decode = stages[-2] if len(stages) > 1 else None
    if not isinstance(decode, DecodeImages) or decode.is_random or decode.transform:
        return stages, MakePixels(chat)
    stages[-2] = dataclasses.replace(decode, keeps_encoded=True)
    return stages, MakePixels(chat, decode)


def bytes_in(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return 0 if value.is_meta else value.nbytes
    if isinstance(value, Mapping | list | tuple):
        return sum(map(bytes_in, value.values() if isinstance(value, Mapping) else value))
    return len(value) if isinstance(value, bytes) else 0


@dataclass(frozen=True, repr=False)
class MakePixels(Transform):
    """For the samples of a row or of a batch."""

    name = "pixels"
    chat: Chat | None = None
    decode: DecodeImages | None = None

    @property
    def is_bulky(self) -> bool:
        return True

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        samples = value.samples if isinstance(value, Group) else value
        whole = [self._whole(dict(sample), item, context) for sample in samples]
        return value._replace(samples=whole) if isinstance(value, Group) else whole

    def _whole(self, sample: dict[str, Any], item: Item, context: StageContext) -> dict[str, Any]:
        if self.chat and PROMPT in sample:
            if self.decode:
                field, encoded = sample.pop(ENCODED)
                sample[field] = decoded_apart(self.decode, encoded, item, context)
            given = self.chat.engine.tensors(sample.pop(PROMPT), self.chat.pictures_in(sample))
            if not torch.equal(given["input_ids"], sample["input_ids"]):
                raise BadData("the processor gives other tokens for the same sample than before")
            sample |= {name: value for name, value in given.items() if not is_per_token(name)}
        if torch.is_tensor(mask := sample.get("pixel_attention_mask")):
            sample["pixel_attention_mask"] = mask.bool()  # as int64 it is 40% of SmolVLM's bytes
        return sample
