"""The `tokenize` stage."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..errors import BadData, check_choice, check_int
from ..items import Chunk
from ..sources.names import Need
from ..sources.text import mend_surrogates
from .base import ItemStage, Place, missing
from .text import as_text
from .tokenizers import Encoder


@dataclass(frozen=True, repr=False)
class Tokenize(ItemStage):
    name = "tokenize"
    encoder: Encoder = dataclasses.field(repr=False)
    tokenizer: str
    length: int
    pad_id: int
    field: str = "text"
    side: str = "left"
    pad: str = "length"
    add_special_tokens: bool = False

    def __post_init__(self) -> None:
        check_int("pad_id", self.pad_id, -(1 << 63))
        check_choice("side", self.side, "left", "right")
        check_choice("pad", self.pad, "length", "longest")

    def needs(self) -> tuple[Need, ...]:
        return (Need((self.field,)),)

    def makes(self) -> tuple[str, ...]:
        return "input_ids", "attention_mask"

    def settings(self) -> str:
        return f"{self!r} {self.encoder.digest()}"

    def run(self, items: Chunk, place: Place) -> None:
        good, texts = [], []
        for item in items:
            try:
                texts.append(self._texts(item.value, place.batched))
                good.append(item)
            except Exception as error:
                self.blame(item, error, place)
        if place.batched:
            results = [self._padded(self.encoder.encode(each)) for each in texts]
        else:
            rows = self.encoder.encode([text for (text,) in texts]) if texts else []
            if self.pad == "length":
                results = list(zip(*self._padded(rows)))
            else:
                results = [(np.array(row, np.int64), np.ones(len(row), np.int64)) for row in rows]
        for item, (ids, mask) in zip(good, results):
            item.value["input_ids"] = torch.from_numpy(ids)
            item.value["attention_mask"] = torch.from_numpy(mask)

    def _texts(self, sample: dict[str, Any], batched: bool) -> list[str]:
        if self.field not in sample:
            raise BadData(f"{missing(f'field {self.field!r}', sample)}; alt_text() sets 'text'")
        values = sample[self.field] if batched else [sample[self.field]]
        return [mend_surrogates(as_text(value)) for value in values]

    def _padded(self, rows: list[list[int]]) -> tuple[Any, Any]:
        width = self.length if self.pad == "length" else max(map(len, rows), default=0)
        lengths = np.array([len(row) for row in rows], np.int64)[:, None]
        steps = np.arange(width)
        real = steps >= width - lengths if self.side == "left" else steps < lengths
        ids = np.full(real.shape, self.pad_id, np.int64)
        ids[real] = [token for row in rows for token in row]
        return ids, real.astype(np.int64)
