"""The `normalize` stage."""

import dataclasses
import functools
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from ..contracts.item import Item
from ..contracts.recipe import Recipe
from ..contracts.transform import StageContext, Transform
from ..core.errors import BadData, ConfigError, check_choice
from ..core.members import missing
from .containers import map_tensors
from .fields import Rename, ToTuple
from .image.decode import MASK_NAME, DecodeImage

Channels = tuple[float, ...]
PRESETS: dict[str, tuple[Channels, Channels]] = {
    "clip": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "siglip": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
}


def statistics(mean_or_preset: Any, std: Any) -> tuple[Channels, Channels]:
    if isinstance(mean_or_preset, str):
        check_choice("the preset", mean_or_preset, *PRESETS)
        if std is not None:
            raise ConfigError("a preset has its own std")
        return PRESETS[mean_or_preset]
    try:
        both = [
            torch.as_tensor(each).double().flatten().expand(3) for each in (mean_or_preset, std)
        ]
        if both[1].min() > 0:
            return tuple(both[0].tolist()), tuple(both[1].tolist())
    except (RuntimeError, TypeError, ValueError):
        pass
    raise ConfigError(
        f"normalize takes a mean and a positive std of 1 or 3 numbers, not {mean_or_preset!r} "
        f"and {std!r}"
    )


@dataclass(frozen=True, repr=False)
class Normalize(Transform):
    name = "normalize"
    mean: Channels
    std: Channels
    dtype: torch.dtype = torch.float32
    fields: tuple[str, ...] = ()
    places: tuple[str | int, ...] = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, torch.dtype) or not self.dtype.is_floating_point:
            raise ConfigError(f"dtype must be a floating-point torch dtype, not {self.dtype!r}")

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        if type(value) is tuple:
            parts: Any = dict(enumerate(value))
        else:
            parts = value if isinstance(value, dict) else {0: value}
        if absent := [field for field in self.fields if field not in parts]:
            raise missing(f"field {absent[0]!r}", parts)
        named = [place for place in self.places if place in parts]
        usual = self.fields or {"image", "video"}.intersection(named)
        # Fields under other names count only if they are plainly pixels.
        others = (
            []
            if usual
            else [name for name in parts if name not in named and _has_pixels(parts[name])]
        )
        chosen = named or [name for name in others if not MASK_NAME.search(str(name))]
        if others and len(others) + len(named) > 1:
            warnings.warn(
                f"normalize() changes {chosen} of {named + others}; choose with fields=",
                stacklevel=1,
            )
        changed: list[torch.Tensor] = []
        for name in chosen:
            parts[name] = map_tensors(
                parts[name], functools.partial(self._change, bool(named), changed)
            )
        if not changed:
            raise BadData("there is no 3 x H x W image or video to normalize")
        if isinstance(value, dict):
            return parts
        return tuple(parts.values()) if type(value) is tuple else parts[0]

    def _change(
        self, named: bool, changed: list[torch.Tensor], tensor: torch.Tensor
    ) -> torch.Tensor:
        of_bytes = tensor.dtype == torch.uint8
        if not _has_channels(tensor) or not (named or of_bytes):
            return tensor
        changed.append(tensor)
        # Not on a device, where looking at a value would make the pass wait.
        if (
            not of_bytes
            and tensor.is_cpu
            and tensor.numel()
            and tensor[..., ::8, ::8].float().max() > 16
        ):
            warnings.warn(
                f"normalize() divides only uint8 by 255, but is given {tensor.dtype} far above 1",
                stacklevel=1,
            )
        mean, std = _constants(self.mean, self.std, of_bytes, tensor.device)
        return tensor.to(torch.float32, copy=True).sub_(mean).div_(std).to(self.dtype)


def picture_places(recipe: Recipe) -> tuple[str | int, ...]:
    """The names, or the places in a tuple, that the image and the video have by now."""
    places: list[str | int] = ["image", "video"]
    for stage in recipe.all_stages():
        if isinstance(stage, DecodeImage):
            places += stage.pictures
        elif isinstance(stage, Rename):
            places += [new for new, old in stage.names.items() if {*old.split(";")} & {*places}]
        elif isinstance(stage, ToTuple):
            places += [n for n, old in enumerate(stage.fields) if {*old.split(";")} & {*places}]
    return tuple(dict.fromkeys(places))


def _has_channels(tensor: torch.Tensor) -> bool:
    return tensor.dim() >= 3 and tensor.shape[-3] == 3


def _has_pixels(value: Any) -> bool:
    found: list[torch.Tensor] = []
    map_tensors(value, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return any(tensor.dtype == torch.uint8 and _has_channels(tensor) for tensor in found)


@functools.cache
def _constants(
    mean: Channels, std: Channels, of_bytes: bool, device: torch.device
) -> tuple[torch.Tensor, ...]:
    both = torch.tensor([mean, std], dtype=torch.float32) * (255 if of_bytes else 1)
    return both.view(2, 3, 1, 1).to(device).unbind()
