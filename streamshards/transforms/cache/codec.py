"""Samples as bytes, with no pickle: a JSON outline followed by raw buffers."""

import json
import math
import struct
from typing import Any

import numpy as np
import torch

from ...core.errors import ConfigError
from ..containers import Pair

_LENGTH = struct.Struct("<Q")


def encode(value: Any) -> bytes:
    buffers: list[Any] = []

    def outline(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            buffers.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return [
                "array" if isinstance(value, np.ndarray) else "scalar",
                value.dtype.str,
                value.shape,
            ]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            buffers.append(value)
            return ["bytes", len(value)]
        if isinstance(value, torch.Tensor):
            flat = value.detach().reshape(-1).contiguous()
            buffers.append(flat.view(torch.uint8).numpy() if flat.numel() else b"")
            return ["tensor", str(value.dtype).removeprefix("torch."), list(value.shape)]
        if isinstance(value, dict):
            return ["dict", [[outline(name), outline(inner)] for name, inner in value.items()]]
        if isinstance(value, Pair):
            return ["pair", value]
        if isinstance(value, list | tuple):
            return [
                "list" if isinstance(value, list) else "tuple",
                [outline(each) for each in value],
            ]
        raise ConfigError(
            f"a {type(value).__name__} cannot be cached; only tensors, arrays, bytes, text, "
            "numbers, and dicts, lists and tuples of them can"
        )

    head = json.dumps(outline(value)).encode()
    return b"".join([_LENGTH.pack(len(head)), head, *buffers])


def decode(data: memoryview) -> Any:
    """Shares no memory with `data`."""
    at = _LENGTH.size + _LENGTH.unpack_from(data)[0]

    def take(size: int) -> Any:
        nonlocal at
        at += size
        return np.frombuffer(data, np.uint8, size, at - size)

    def build(outline: Any) -> Any:
        if not isinstance(outline, list):
            return outline
        kind, detail, *shape = outline
        if kind == "bytes":
            return take(detail).tobytes()
        if kind == "tensor":
            dtype = getattr(torch, detail)
            if not (size := math.prod(shape[0]) * dtype.itemsize):
                return torch.empty(shape[0], dtype=dtype)
            return torch.from_numpy(take(size).copy()).view(dtype).reshape(shape[0])
        if kind in ("array", "scalar"):
            raw = take(math.prod(shape[0]) * np.dtype(detail).itemsize)
            array = raw.copy().view(detail).reshape(shape[0])
            return array if kind == "array" else array[()]
        if kind == "pair":
            return Pair(*detail)
        if kind == "dict":
            return {build(name): build(inner) for name, inner in detail}
        return (list if kind == "list" else tuple)(map(build, detail))

    return build(json.loads(bytes(data[_LENGTH.size : at])))
