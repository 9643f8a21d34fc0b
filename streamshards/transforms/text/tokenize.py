"""The `tokenize` stage."""

import dataclasses
import functools
import struct
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...contracts.item import Chunk
from ...contracts.transform import StageContext, Transform
from ...core.errors import BadData, ConfigError, check_choice, check_int, check_names
from ...core.members import Need, missing
from ...io.text import mend_surrogates
from ..batching.blocks import rows_of
from .alt_text import as_text
from .tokenizers import Encoder


def token_fields(out: Any) -> tuple[str, str]:
    """The names of the ids and of the mask. One name goes in front of the usual two."""
    if out is None:
        return Tokenize.out
    names = check_names("out", out)
    if isinstance(out, str):
        return f"{out}_input_ids", f"{out}_attention_mask"
    if len(set(names)) != 2 or len(names) != 2:
        raise ConfigError(f"out takes a prefix, or the names of the ids and the mask, not {out!r}")
    return names[0], names[1]


@dataclass(frozen=True, repr=False)
class Tokenize(Transform):
    name = "tokenize"
    handles_rows = True
    encoder: Encoder = dataclasses.field(repr=False)
    tokenizer: str
    length: int
    pad_id: int
    field: str = "text"
    side: str = "left"
    pad: str = "length"
    add_special_tokens: bool = False
    out: tuple[str, str] = ("input_ids", "attention_mask")

    def __post_init__(self) -> None:
        check_int("pad_id", self.pad_id, -(1 << 63))
        check_choice("side", self.side, "left", "right")
        check_choice("pad", self.pad, "length", "longest")

    def needs(self) -> tuple[Need, ...]:
        return (Need((self.field,)),)

    def makes(self) -> tuple[str, ...]:
        return self.out

    def settings(self) -> str:
        return f"{self!r} {self.encoder.digest()}"

    def run(self, items: Chunk, context: StageContext) -> None:
        good, texts = [], []
        for item in items:
            try:
                texts.append(self._text(item.value, context.batched))
                good.append(item)
            except Exception as error:
                self.blame(item, error, context)
        if not good:
            return
        results: Iterable[Iterable[Any]]
        if context.batched:
            results = [map(torch.from_numpy, self._padded(each)) for each in texts]
        elif self.pad == "longest":
            arrays = [np.array(ids, np.int64) for ids in self.encoder.encode(texts)]
            results = [map(torch.from_numpy, (ids, np.ones_like(ids))) for ids in arrays]
        elif context.wants_rows:
            results = zip(*map(rows_of, self._padded(texts)))
        else:
            results = [map(torch.from_numpy, both) for both in zip(*self._padded(texts))]
        for item, result in zip(good, results):
            item.value[self.out[0]], item.value[self.out[1]] = result

    def _text(self, sample: dict[str, Any], batched: bool) -> Any:
        if self.field not in sample:
            raise BadData(f"{missing(f'field {self.field!r}', sample)}; alt_text() sets 'text'")
        if batched:
            return [mend_surrogates(as_text(value)) for value in sample[self.field]]
        return mend_surrogates(as_text(sample[self.field]))

    def _padded(self, texts: list[str]) -> tuple[Any, Any]:
        """The ids and the mask.

        Not `pad_sequence`, whose tensor for each row lets go of the GIL: with it, reading and
        tokenizing the benchmark's `small` corpus ran at 0.55 of this speed.
        """
        rows = self.encoder.encode(texts)
        width = self.length if self.pad == "length" else max(map(len, rows), default=0)
        layouts = [_layout(len(row), width, self.side) for row in rows]
        ids = array("q", [self.pad_id]) * (len(rows) * width)
        for number, (row, (pack_into, start, _)) in enumerate(zip(rows, layouts)):
            pack_into(ids, 8 * (number * width + start), *row)
        mask, shape = bytearray().join([ones for _, _, ones in layouts]), (len(rows), width)
        return np.ndarray(shape, np.int64, ids), np.ndarray(shape, np.int64, mask)


@functools.lru_cache(256)
def _layout(count: int, width: int, side: str) -> tuple[Callable[..., None], int, bytes]:
    """For a row of so many ids: what writes them, where the first goes, and the row's mask."""
    start = width - count if side == "left" else 0
    mask = bytes(8 * start) + struct.pack("q", 1) * count
    return struct.Struct(f"{count}q").pack_into, start, mask.ljust(8 * width, b"\0")
