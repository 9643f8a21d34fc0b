"""`decode_image(device=...)`: JPEGs in one call through torchcodec, which is nvJPEG on a GPU."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import ConfigError, import_extra
from ..items import Chunk, Item
from . import jpeg, resize
from .base import Place
from .device import move
from .image import DecodeImage


@dataclass(frozen=True, repr=False)
class DecodeImageOnDevice(DecodeImage):
    device: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.transform or self.fast:
            raise ConfigError("device= goes with neither transform= nor fast=")
        if not hasattr(import_extra("torchcodec.decoders", "gpu"), "decode_jpeg"):
            raise ConfigError("decode_image(device=...) needs torchcodec 1.0 or later")

    @property
    def target(self) -> str:
        return self.device

    def run(self, items: Chunk, place: Place) -> None:
        device = place.devices[self.device]
        taken = {item: found for item in items if (found := self._whole_jpeg(item))}
        # torchcodec would apply the EXIF orientation itself, whatever `exif` says.
        payloads = [
            item.value[field].replace(b"Exif\0\0", b"Skip\0\0")
            for item, (field, _) in taken.items()
        ]
        images = _decode_all(payloads, device)
        done = set()
        for (item, (field, header)), image in zip(taken.items(), images):
            if image is not None and image.shape == (3, header.height, header.width):
                seed = place.seed(item) if self.is_random else 0
                cut, turn = self.framing.plan(header.height, header.width, header.turn, seed)
                image = resize.resize_tensor(image, cut, as_float=True) if cut else image
                del item.value[field]
                item.value["image"] = self.framed(resize.turned_tensor(image, turn))
                done.add(item)
        self.run_each([item for item in items if item not in done], place)

    def apply(self, value: Any, item: Item, place: Place) -> Any:
        """The way of each image that the device's decoder cannot take."""
        value = super().apply(value, item, place)
        value["image"] = move(value["image"], place.devices[self.device])
        return value

    def _whole_jpeg(self, item: Item) -> tuple[str, jpeg.Header] | None:
        with contextlib.suppress(Exception):  # the fallback words the complaint
            data = item.value[field := self.find(item.value)]
            header = jpeg.read_header(data, self.exif)
            # A cut JPEG may be decoded without complaint, so only one that ends rightly goes.
            ends = data.endswith(b"\xff\xd9")
            if header and ends and header.height * header.width <= self.limits.pixels:
                return field, header
        return None


def _decode_all(payloads: list[bytes], device: torch.device) -> list[torch.Tensor | None]:
    if not payloads:
        return []
    try:
        return list(import_extra("torchcodec.decoders", "gpu").decode_jpeg(payloads, device=device))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):
        if len(payloads) == 1:
            return [None]
    half = len(payloads) // 2
    return _decode_all(payloads[:half], device) + _decode_all(payloads[half:], device)
