"""What `pack` does to the tokens: before it chooses a row's samples, and after."""

import itertools
import numbers
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...contracts.item import Item
from ...contracts.transform import StageContext, Transform
from ...core.errors import BadData, ConfigError
from ...core.members import missing
from ..chat.processor import is_token_types
from ..chat.stage import IGNORED_LABEL
from ..containers import as_tensor, is_array
from .blocks import tensor_of
from .padding import check_fits

ROW_FIELDS = ("position_ids", "segment_ids")
BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_LABELS = ("labels", "shift_labels")


def fill_values(fields: tuple[str, ...], fill: Any) -> dict[str, float]:
    """The padding of each field, in the order of `fields`."""
    if not isinstance(fill := {} if fill is None else fill, Mapping):
        raise ConfigError(f'fill maps fields to numbers, as in {{"input_ids": 2}}, not {fill!r}')
    for field, value in fill.items():
        if field not in fields:
            raise ConfigError(f"fill names {field!r}, which is not among fields={list(fields)}")
        if not isinstance(value, numbers.Real):
            raise ConfigError(f"fill[{field!r}] must be a number, not {value!r}")
    return {name: fill.get(name, IGNORED_LABEL if name in _LABELS else 0) for name in fields}


def with_token_types(samples: Sequence[Mapping[str, Any]]) -> tuple[list[Any], list[str]]:
    """Conversations and their fields of token types, where those that lack one have zeros."""
    names = list(filter(is_token_types, dict.fromkeys(itertools.chain(*samples))))
    filled = [dict(sample) for sample in samples]
    for sample, name in itertools.product(filled, names):
        if name not in sample:
            sample[name] = torch.zeros_like(tensor_of(sample["input_ids"]))
    return filled, names


@dataclass(frozen=True, repr=False)
class StripPadding(Transform):
    """Checks each sample alone, so that a bad one never spoils a row.

    `pictures` are the fields that a processor makes of them.
    """

    name = "pack"
    length: int
    fill: Mapping[str, float]
    cut: bool
    is_chat: bool = False
    pictures: frozenset[str] = frozenset()

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        if not isinstance(value, Mapping):
            raise ConfigError(f"pack() takes dicts, not a {type(value).__name__}")
        sample = dict(value)
        columns = {field: _per_token(sample, field) for field in self.fill}
        labels, tokens = sample.get("labels"), next(iter(columns.values()))
        if "labels" not in columns and getattr(labels, "shape", None) == tokens.shape:
            warnings.warn(
                "pack() lists the labels; to pack them, name them in fields=", stacklevel=1
            )
        if "attention_mask" in sample:
            real = _per_token(sample, "attention_mask").bool()
            del sample["attention_mask"]
            if real.dim() != 1:
                raise BadData(f"attention_mask must have one axis, not {tuple(real.shape)}")
            columns = {
                field: column[real] if len(column) == len(real) else column
                for field, column in columns.items()
            }
            sizes = {"attention_mask": int(real.sum())}
        else:
            sizes = {}
        sizes |= {field: len(column) for field, column in columns.items()}
        if len(set(sizes.values())) > 1:
            raise BadData(f"the fields must have a value for each token, but have {sizes}")
        if (size := max(sizes.values())) > self.length:
            has_pictures = not self.pictures.isdisjoint(sample)
            if has_pictures or not self.cut:
                how = "one with pictures is never cut" if has_pictures else 'too_long="cut" cuts it'
                raise BadData(f"it has {size} tokens, and a row only {self.length}; {how}")
            if self.is_chat:
                columns |= {name: sample[name] for name in filter(is_token_types, sample)}
        for field, column in columns.items():
            check_fits(field, column.dtype, self.fill.get(field, 0))
            sample[field] = column[: self.length].clone() if size > self.length else column
        return sample


def _per_token(sample: Mapping[str, Any], field: str) -> torch.Tensor:
    if field not in sample:
        raise missing(f"field {field!r}", sample)
    value = sample[field]
    if isinstance(value, list | tuple):
        value = np.array(value, None if value else np.int64)
    if not is_array(value) or not value.ndim:
        raise BadData(f"{field!r} must be a tensor or a list of numbers, one for each token")
    if value.ndim > 1 and len(value) == 1 and field in ("input_ids", "labels", "attention_mask"):
        value = value[0]  # as return_tensors="pt" gives them
    return as_tensor(value)


@dataclass(frozen=True, repr=False)
class JoinRow(Transform):
    name = "pack"
    length: int
    fill: Mapping[str, float]
    is_chat: bool = False

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        value, types = with_token_types(value) if self.is_chat else (value, [])
        names = dict.fromkeys(itertools.chain(*value))
        row: dict[str, Any] = {name: [sample.get(name) for sample in value] for name in names}
        sizes = np.array([len(column) for column in row[next(iter(self.fill))]])
        starts, used = np.cumsum(sizes) - sizes, int(sizes.sum())
        for field, fill in (dict.fromkeys(types, 0) | {**self.fill}).items():
            tokens = torch.cat(row[field])
            row[field] = tokens.new_full((self.length, *tokens.shape[1:]), fill)
            row[field][:used] = tokens
        if "labels" in self.fill:
            # A model shifts its labels, and would predict this token from the sample before.
            row["labels"][starts[sizes > 0]] = IGNORED_LABEL
        positions, segments = np.zeros((2, self.length), np.int64)
        positions[:used] = np.arange(used) - np.repeat(starts, sizes)
        segments[:used] = np.repeat(np.arange(1, len(sizes) + 1), sizes)
        row.update(zip(ROW_FIELDS, map(torch.from_numpy, (positions, segments))))
        return row


def sequence_bounds(position_ids: torch.Tensor) -> dict[str, Any]:
    """The arguments by which flash attention tells the samples of a whole batch apart."""
    positions = position_ids.numpy().reshape(-1)
    bounds = np.append(np.flatnonzero(positions == 0), len(positions)).astype(np.int32)
    longest, both = int(np.diff(bounds).max()), torch.from_numpy(bounds)
    return dict(zip(BOUNDS, (both, both, longest, longest)))
