"""The `normalize` stage."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from ..core.errors import BadData, ConfigError, check_choice
from ..core.item import Item
from ..core.transform import StageContext, Transform
from .containers import map_tensors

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

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, torch.dtype) or not self.dtype.is_floating_point:
            raise ConfigError(f"dtype must be a floating-point torch dtype, not {self.dtype!r}")

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        changed = 0

        def change(tensor: torch.Tensor, named: bool = False) -> torch.Tensor:
            nonlocal changed
            if (
                tensor.dim() < 3
                or tensor.shape[-3] != 3
                or not (named or tensor.dtype == torch.uint8)
            ):
                return tensor
            changed += 1
            mean, std = _constants(self.mean, self.std, tensor.dtype == torch.uint8, tensor.device)
            return tensor.to(torch.float32, copy=True).sub_(mean).div_(std).to(self.dtype)

        fields = [name for name in ("image", "video") if isinstance(value, dict) and name in value]
        for name in fields:
            value[name] = map_tensors(value[name], functools.partial(change, named=True))
        value = value if fields else map_tensors(value, change)
        if not changed:
            raise BadData("there is no 3 x H x W image or video to normalize")
        return value


@functools.cache
def _constants(
    mean: Channels, std: Channels, of_bytes: bool, device: torch.device
) -> tuple[torch.Tensor, ...]:
    both = torch.tensor([mean, std], dtype=torch.float32) * (255 if of_bytes else 1)
    return both.view(2, 3, 1, 1).to(device).unbind()
