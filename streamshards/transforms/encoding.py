"""A sample's values as the bytes of members, by their extensions: the reverse of `decode`."""

import gzip
import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image

from ..core.members import IMAGE_FIELDS, JSON_FIELDS, NUMBER_FIELDS, kind_of
from .containers import as_tensor, is_array, map_tensors


def members_of(sample: Mapping[str, Any]) -> dict[str, bytes]:
    return {field: encoded(field, value) for field, value in sample.items() if field[:2] != "__"}


def encoded(field: str, value: Any) -> bytes:
    """Bytes are taken to be encoded already."""
    from webdataset.writer import default_handlers, encode_based_on_extension1

    kind = kind_of(field.lower())
    if isinstance(value, bytes):
        return value
    if kind == "gz":
        return gzip.compress(encoded(field[:-3], value), mtime=0)
    if isinstance(value, str):
        return value.encode()
    if kind in JSON_FIELDS or kind.endswith("json"):
        return json.dumps(value, default=_as_json).encode()
    if value is None:
        raise TypeError(f"{field!r} is None")
    if kind == "cls" and isinstance(
        number := value.item() if is_array(value) else value, bool | float
    ):
        if number != int(number):
            raise TypeError(f"a class must be a whole number, not {number}")
        value = int(number)
    if kind in NUMBER_FIELDS and is_array(value):
        return str(value.item()).encode()
    if kind == "safetensors":
        if not isinstance(value, Mapping):
            raise TypeError("a safetensors member takes a dict of tensors; for one, use npy")
        own = {name: _compact(as_tensor(each)) for name, each in value.items()}
        return safetensors.torch.save(own)
    if kind in ("pt", "pth"):
        value = as_tensor(value) if is_array(value) else value
        torch.save(map_tensors(value, _compact), file := io.BytesIO())
        return file.getvalue()
    if kind in ("npy", "npz"):
        value = np.array(value) if isinstance(value, list | tuple) else value
        value = map_tensors(value, lambda tensor: tensor.numpy(force=True))
    elif kind in (*IMAGE_FIELDS, "image", "img") and isinstance(value, torch.Tensor):
        value = as_picture(value)
    elif kind not in default_handlers:
        raise TypeError(f"{field!r} has no extension that says how, such as {field}.npy or .json")
    data = encode_based_on_extension1(value, kind, default_handlers)
    return data.encode() if isinstance(data, str) else bytes(data)


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """A view would be saved with all that it is a view of."""
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format)


def _as_json(value: Any) -> Any:
    if not isinstance(value, torch.Tensor | np.ndarray | np.generic):
        raise TypeError(f"a {type(value).__name__} is no JSON")
    return value.tolist()


def as_picture(tensor: torch.Tensor) -> Image.Image:
    if tensor.dtype != torch.uint8 or tensor.shape[:-2] not in ((), (1,), (3,), (4,)):
        shape = tuple(tensor.shape)
        raise TypeError(f"a picture must be uint8 of C x H x W, not {tensor.dtype} of {shape}")
    bands = [Image.fromarray(x) for x in tensor.numpy(force=True).reshape(-1, *tensor.shape[-2:])]
    return Image.merge({1: "L", 3: "RGB", 4: "RGBA"}[len(bands)], bands)
