"""How a group of samples becomes one batch."""

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ...contracts.item import Item
from ...contracts.recipe import Recipe
from ...contracts.transform import StageContext, Transform
from ...core.errors import BadData, ConfigError, check_callable
from ..chat.stage import IGNORED_LABEL, chats_of, picture_fields_of
from ..containers import Pair, as_tensor, is_array, is_tensordict
from ..text.tokenize import Tokenize
from .blocks import is_row, stack_rows, tensor_of
from .packed_rows import sequence_bounds, with_token_types
from .padding import Padding, padded

_NUMBERS = (bool, int, float, np.bool_, np.integer, np.floating)


class Group(NamedTuple):
    """The first `valid` samples are real, and the rest repeats."""

    samples: list[Any]
    valid: int


def check_collate(name: str, collate: Any, pad: tuple[Padding, ...]) -> None:
    if collate is not None:
        check_callable(name, collate)
        if pad:
            raise ConfigError(f"{name}= replaces the default, so it must do its own padding")


def _unpadded_tokens(recipe: Recipe) -> dict[str, Padding]:
    """The fields whose padding `tokenize` or `chat` leaves to the batch."""
    found: dict[str, Padding] = {}
    for stage in itertools.takewhile(lambda stage: not stage.makes_batches, recipe.all_stages()):
        if isinstance(stage, Tokenize) and stage.pad == "longest":
            for field, fill in zip(stage.out, (stage.pad_id, 0)):
                padding = Padding(field, fill, side=stage.side)
                if found.setdefault(field, padding) != padding:
                    raise ConfigError(
                        'tokenize(pad="longest") stages of one batch need one side and pad_id'
                    )
    for chat in chats_of(recipe):
        fills = {"input_ids": chat.engine.pad_id, "attention_mask": 0, "labels": IGNORED_LABEL}
        found |= {field: Padding(field, fill, side="right") for field, fill in fills.items()}
    return found


@dataclass(frozen=True, repr=False)
class Stack(Transform):
    name = "batch"
    collate: Callable[[list[Any]], Any] | None
    pad: tuple[Padding, ...]
    tokens: Mapping[str, Padding]
    packed: bool
    is_chat: bool = False
    pictures: frozenset[str] = frozenset()  # the fields that a processor made of them

    @property
    def runs_user_code(self) -> bool:
        return self.collate is not None

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        samples, valid = value
        batch = (self.collate or self._collate)(samples)
        if batch is None:
            raise BadData("collate returned None")
        holder = batch[0] if isinstance(batch, tuple) and batch else batch
        if isinstance(holder, dict) or is_tensordict(holder):
            flags = torch.arange(len(samples)) < valid
            if is_tensordict(holder):
                flags = flags.view(-1, *[1] * (holder.ndim - 1)).expand(holder.batch_size)
            holder["__valid__"] = flags
        return batch

    def _collate(self, samples: Sequence[Any]) -> Any:
        first = samples[0]
        if isinstance(first, Mapping) and not is_tensordict(first):
            return self._fields(samples)
        if is_row(first) or not isinstance(first, tuple | list):
            return _stack(samples, "the samples")
        if any(len(sample) != len(first) for sample in samples):
            raise BadData("the samples are tuples of different lengths")
        data, *others = zip(*samples)
        columns = [_stack(column, f"element {n}") for n, column in enumerate(others, 1)]
        return (self._collate(data), *columns)

    def _fields(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        pad = {padding.field: padding for padding in self.pad}
        batch: dict[str, Any] = {}
        samples, types = with_token_types(samples) if self.is_chat else (samples, [])
        tokens = {field: Padding(field) for field in types} | {**self.tokens}
        for field in dict.fromkeys(itertools.chain(*samples, pad)):
            column = [sample.get(field) for sample in samples]
            is_tokens = field in tokens
            if is_tokens or field in pad or field in self.pictures:
                column = list(map(tensor_of, column))
            if is_tokens and all(map(is_array, column)):
                batch[field], _ = padded(column, tokens[field])
            elif field in pad:
                padding = self._beside_tokens(pad[field], column, samples)
                batch[field], batch[f"{field}_mask"] = padded(column, padding)
            else:
                is_listed = field == "__key__" or field in self.pictures
                batch[field] = column if is_listed else _stack(column, repr(field))
        if self.packed and torch.is_tensor(batch.get("position_ids")):
            batch |= sequence_bounds(batch["position_ids"])
        return batch

    def _beside_tokens(
        self, padding: Padding, column: list[Any], samples: Sequence[Mapping[str, Any]]
    ) -> Padding:
        """A field with a value for each token must stay in line with the tokens."""
        sides = [
            tokens.side
            for field, tokens in self.tokens.items()
            if all(_have_one_shape(a, tensor_of(b.get(field))) for a, b in zip(column, samples))
        ]
        if padding.side or not sides:
            return padding
        if padding.field == "labels" and padding.value is None:
            warnings.warn(
                'labels are padded with 0, which is a token; pass pad={"labels": -100}',
                stacklevel=1,
            )
        return padding._replace(side=sides[0])


def stack_for(
    recipe: Recipe,
    collate: Callable[[list[Any]], Any] | None,
    pad: tuple[Padding, ...],
    kind: type[Stack] = Stack,
) -> Stack:
    packed = any("segment_ids" in (stage.makes() or ()) for stage in recipe.all_stages())
    tokens = {} if packed else _unpadded_tokens(recipe)
    return kind(collate, pad, tokens, packed, bool(chats_of(recipe)), picture_fields_of(recipe))


def _have_one_shape(*values: Any) -> bool:
    shapes = {
        (len(each),) if isinstance(each, list) else getattr(each, "shape", None) for each in values
    }
    return len(shapes) == 1 and None not in shapes


def _stack(column: Sequence[Any], what: str) -> Any:
    if tuple in set(map(type, column)):
        if (stacked := stack_rows(column)) is not None:
            return stacked
        column = list(map(tensor_of, column))
    if all(map(is_array, column)) or all(map(is_tensordict, column)):
        shapes = {value.shape for value in column}
        if len(shapes) > 1:
            some = " and ".join(map(str, sorted(map(tuple, shapes))[:2]))
            raise BadData(
                f"{what} has different shapes, such as {some}; give the samples one size, name "
                "the field in batch(pad=[...]), or pass by= or collate="
            )
        return torch.stack([as_tensor(each) if is_array(each) else each for each in column])
    if all(type(value) is Pair for value in column):
        return torch.from_numpy(np.array(column))
    if all(isinstance(value, _NUMBERS) for value in column):
        numbers = np.array(column)
        # Whole numbers beyond int64 would come out rounded.
        if all(not isinstance(each, int) or -(1 << 63) <= each < 1 << 63 for each in column):
            return torch.from_numpy(numbers)
    return list(column)
