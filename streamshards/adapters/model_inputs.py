"""From a batch to the arguments of a model of transformers."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

import torch
from torch.nn.utils.rnn import pad_sequence

from ..core.errors import ConfigError
from ..transforms.batching.packed_rows import BOUNDS
from ..transforms.chat.processor import is_per_token, is_token_types
from ..transforms.chat.stage import IGNORED_LABEL
from .known_models import Known, known_as, unwrapped


def model_inputs(model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments for a packed or padded batch, with the loss of its samples run alone.

    Pictures are joined in the order of their tokens, positions are those that this model wants,
    and padding has no labels. A batch with no label at all has a loss of 0.

    Args:
        model: A model of transformers, also inside DDP, FSDP, PEFT or `torch.compile`. Any other
            gets all fields that do not start with `__`, and `use_cache=False` for packed rows.
        batch: What `batch` made, on the model's device. It is not changed.

    Raises:
        ConfigError: The rows are packed, and this model is known to let their samples mix.

    Examples:
        >>> tokens = ss.shards("data/").alt_text().tokenize("bytes", length=32)
        >>> labelled = tokens.map(lambda x: x | {"labels": x["input_ids"]})
        >>> batch = next(iter(labelled.pack(64, fields=["input_ids", "labels"]).batch(2)))
        >>> bool(llama(**ss.model_inputs(llama, batch)).loss > 0)
        True
    """
    given = {name: value for name, value in batch.items() if not name.startswith("__")}
    if "segment_ids" in given:  # with a cache, a model lets a row's samples see each other
        given["use_cache"] = False
    _ignore_labels(given, ~torch.as_tensor(batch.get("__valid__", True)).view(-1, 1))
    if (known := known_as(model)) and torch.is_tensor(given.get("input_ids")):
        pictures = {name: _joined(name, given) for name in picture_lists(known, given)}
        given |= pictures
        if "segment_ids" in given:
            if given["input_ids"].dim() != 2:
                raise ConfigError("model_inputs takes a batch of rows, so add batch(1) after pack")
            _keep_samples_apart(known, given, bool(pictures))
        elif known.is_causal:
            _pass_over_padding(known, given)
        given = {name: value for name, value in given.items() if known.wants(name, value)}
    labels = given.get("labels")
    if _are_tokens(labels) and (labels == IGNORED_LABEL).all() and _takes_any_keyword(model):
        given["num_items_in_batch"] = 1  # or the mean would be 0 / 0
    return given


def picture_lists(known: Known, batch: Mapping[str, Any]) -> list[str]:
    """The model's arguments that hold a tensor, or None, for each sample."""
    return [
        name
        for name, value in batch.items()
        if name in known.parameters and not is_token_types(name) and isinstance(value, list)
        if all(map(torch.is_tensor, _leaves(value))) and any(True for _ in _leaves(value))
    ]


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for each in value:
            yield from _leaves(each)
    elif value is not None:
        yield value


def _joined(name: str, batch: Mapping[str, Any]) -> torch.Tensor:
    """As the processor would give them for all the samples together."""
    parts, has_masks = list(_leaves(batch[name])), "pixel_attention_mask" in batch
    if has_masks and name.startswith("pixel_") and parts[0].dim() == 4 + (name == "pixel_values"):
        # SmolVLM takes samples x tiles. As the tiles of one sample they need no padding.
        return _padded_cat([part.flatten(0, 1) for part in parts])[None]
    is_one_picture = name == "pixel_values" and parts[0].dim() == 3 and not has_masks
    if is_one_picture or (name.endswith("_thw") and parts[0].dim() == 1):
        parts = [part[None] for part in parts]
    return _padded_cat(parts)


def _padded_cat(parts: list[torch.Tensor]) -> torch.Tensor:
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(parts)
    sizes = map(max, zip(*(part.shape[1:] for part in parts)))
    whole = parts[0].new_zeros(sum(map(len, parts)), *sizes)
    for part, room in zip(parts, whole.split(list(map(len, parts)))):
        room[tuple(map(slice, part.shape))] = part
    return whole


def _keep_samples_apart(known: Known, given: dict[str, Any], has_pictures: bool) -> None:
    segments, mask = given["segment_ids"], given.get("attention_mask")
    has_own_mask = mask is not None and getattr(mask, "ndim", 4) == 4
    known.refuse_if_it_leaks(has_own_mask)
    if not has_own_mask:  # transformers goes by the positions only if there is no mask
        given.pop("attention_mask", None)
    real = segments > 0
    for name in list(filter(is_token_types, given)):
        if isinstance(given[name], list):  # since `pack` was not told of it
            values = torch.cat([each.flatten() for each in _leaves(given[name])])
            given[name] = values.new_zeros(real.shape).masked_scatter(real, values)
    if known.rope_index and given["position_ids"].dim() == 2:
        given["position_ids"] = _spatial_positions(known, given)
    types = {name: given[name] for name in filter(is_token_types, given)}
    if has_pictures and types and known.make_masks and not has_own_mask:
        given["attention_mask"], has_own_mask = _masks_of(known, segments, types), True
    if has_pictures and known.is_stock:
        # The vision tower would take the bounds for its own. Without them, flash attention tells
        # samples apart only in a single row.
        for name in BOUNDS:
            given.pop(name, None)
        if known.uses_flash_attention and not has_own_mask:
            for name in given:
                if is_per_token(name) or name in ("position_ids", "shift_labels"):
                    given[name] = given[name].flatten(-2).unsqueeze(-2)


def _spatial_positions(known: Known, given: dict[str, Any]) -> torch.Tensor:
    """The plain positions, which keep samples apart, and then those of time, height and width."""
    plain, real = given["position_ids"], given["segment_ids"] > 0
    spatial = plain.expand(3, -1, -1)
    if any(torch.is_tensor(given.get(f"{kind}_grid_thw")) for kind in ("image", "video")):
        ids, config = given["input_ids"], known.model.config
        types = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
        per_token = {"mm_token_type_ids": types, "attention_mask": real.long(), "input_ids": ids}
        per_token |= {name: given[name] for name in filter(is_token_types, given)}
        starts = (plain[real] == 0).nonzero()[1:, 0].tolist()
        alone = {  # with a row for each sample
            name: pad_sequence(list(value[real].tensor_split(starts)), batch_first=True)
            for name, value in per_token.items()
        }
        wanted = inspect.signature(known.rope_index).parameters
        found, _ = known.rope_index(**{k: v for k, v in (given | alone).items() if k in wanted})
        spatial = found.new_zeros(len(found), *plain.shape)
        spatial[:, real] = found[:, alone["attention_mask"].bool()]
    return torch.cat([plain[None].to(spatial), spatial])


def _masks_of(known: Known, segments: torch.Tensor, types: dict[str, Any]) -> Any:
    """The model's own for a row as one sample, less what crosses from a sample into another.

    Left to itself, Gemma 3 would look for a packed sample's pictures at the start of the row.
    """
    model, ones = known.model, torch.ones_like(segments)
    embeddings = segments.new_empty((*segments.shape, 0), dtype=model.dtype)
    masks = known.make_masks(model.config, embeddings, ones, None, None, **types)
    crosses = (segments[:, :, None] != segments[:, None, :])[:, None]

    def kept_apart(mask: Any) -> Any:
        if not torch.is_tensor(mask) or mask.dim() != 4:
            raise ConfigError(
                f"{type(model).__name__} takes packed rows with pictures only with "
                'attn_implementation="sdpa" or "eager"'
            )
        closed = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        return mask.masked_fill(crosses, closed)

    if isinstance(masks, dict):
        return {kind: kept_apart(mask) for kind, mask in masks.items()}
    return kept_apart(masks)


def _pass_over_padding(known: Known, given: dict[str, Any]) -> None:
    mask: Any = given.get("attention_mask")
    if not torch.is_tensor(mask) or mask.shape != given["input_ids"].shape:
        return
    counts = mask.long().cumsum(-1)
    # After padding on the left, the first token would be predicted from that.
    _ignore_labels(given, (mask == 0) | (counts == 1))
    if "position_ids" in known.parameters and not known.rope_index and not mask[:, 0].all():
        given.setdefault("position_ids", (counts - 1).clamp(min=0))


def _ignore_labels(given: dict[str, Any], where: torch.Tensor) -> None:
    """`where` is for rows or for tokens."""
    for name in ("labels", "shift_labels") if where.shape[1] == 1 else ("labels",):
        if _are_tokens(labels := given.get(name)) and where.shape[1] in (1, labels.shape[1]):
            given[name] = labels.masked_fill(where.to(labels.device), IGNORED_LABEL)


def _are_tokens(labels: Any) -> TypeGuard[torch.Tensor]:
    return torch.is_tensor(labels) and labels.dim() == 2 and labels.dtype == torch.int64


def _takes_any_keyword(model: Any) -> bool:
    forward = getattr(unwrapped(model), "forward", model)
    return inspect.getfullargspec(inspect.unwrap(forward)).varkw is not None
