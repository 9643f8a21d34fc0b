"""`decode_image(device=...)`: JPEGs in one call through torchcodec, which is nvJPEG on a GPU."""

import functools
import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from ...contracts.transform import StageContext
from ...core.errors import BadData, ConfigError, describe, import_extra
from ..codec_library import check_jpeg_decoder
from ..to_device import move
from . import jpeg, resize
from .decode import DecodeImage
from .geometry import CropPlan
from .jpeg_chunks import JpegPlan
from .jpeg_damage import complaint_about

# torch's antialiasing keeps its filter in a GPU's shared memory. That is full at 47 times with
# CUDA, and at 31 with the 64 lanes of ROCm.
_MOST_SHRINKING = 30


@dataclass(frozen=True, repr=False)
class DecodeImageOnDevice(DecodeImage):
    handles_rows = False
    device: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.transform or self.fast:
            raise ConfigError("device= goes with neither transform= nor fast=")
        check_jpeg_decoder()

    @property
    def target(self) -> str:
        return self.device

    def decode_jpegs(
        self, payloads: Sequence[bytes], plans: Sequence[JpegPlan], context: StageContext
    ) -> list[Any]:
        device = context.devices[self.device]
        whole = [
            n
            for n, (data, plan) in enumerate(zip(payloads, plans))
            if _can_resize(plan.cut) and _seems_whole(data, device)
        ]
        # torchcodec would apply the EXIF orientation itself, whatever `exif` says.
        unturned = [payloads[n].replace(b"Exif\0\0", b"Skip\0\0") for n in whole]
        images = {}
        for n, image in zip(whole, _decode_all(unturned, device)):
            cut, header = plans[n].cut, jpeg.read_header(payloads[n], exif=False)
            if image is not None and header and image.shape == (3, header.height, header.width):
                image = resize.resize_tensor(image, cut, as_float=True) if cut else image
                images[n] = resize.turned_tensor(image, plans[n].turn)
        if rest := [n for n in range(len(payloads)) if n not in images]:
            payloads_left, plans_left = [payloads[n] for n in rest], [plans[n] for n in rest]
            images.update(zip(rest, super().decode_jpegs(payloads_left, plans_left, context)))
        return [images[n] for n in range(len(payloads))]

    def finished(self, image: Any, context: StageContext) -> Any:
        image, device = super().finished(image, context), context.devices[self.device]
        try:
            return move(image, device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ConfigError(f"{device} takes no pictures: {error}") from error


def _can_resize(cut: CropPlan | None) -> bool:
    return cut is None or all(axis.region[1] <= _MOST_SHRINKING * axis.resized for axis in cut)


def _seems_whole(data: bytes, device: torch.device) -> bool:
    """torchcodec decodes a cut JPEG without complaint, so a doubtful one is left to libjpeg."""
    if not data.endswith(b"\xff\xd9") or data.endswith(bytes(8) + b"\xff\xd9"):
        return False
    try:  # on a GPU this would cost what the GPU saves
        return device.type != "cpu" or complaint_about(data, "RGB") is None
    except BadData:
        return False


def _decode_all(payloads: list[bytes], device: torch.device) -> list[torch.Tensor | None]:
    """None for those that it cannot decode."""
    images = _attempt(payloads, device) if payloads else []
    if not isinstance(images, Exception):
        return images
    if isinstance(failure := _attempt([_sound_jpeg()], device), Exception):
        warnings.warn(
            f"the JPEG decoder on {device} fails even on a sound picture, so the CPU decodes "
            f"instead, which is far slower: {describe(failure)}",
            RuntimeWarning,
            stacklevel=1,
        )
        return [None] * len(payloads)
    if len(payloads) == 1:
        return [None]
    half = len(payloads) // 2
    return _decode_all(payloads[:half], device) + _decode_all(payloads[half:], device)


def _attempt(payloads: list[bytes], device: torch.device) -> list[torch.Tensor | None] | Exception:
    try:
        return list(import_extra("torchcodec.decoders", "gpu").decode_jpeg(payloads, device=device))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        return error


@functools.cache
def _sound_jpeg() -> bytes:
    Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()
