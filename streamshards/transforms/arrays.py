"""The `decode_arrays` stage. Formats are told by their bytes, and no pickle is ever run."""

import dataclasses
import io
import math
import pickle
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch

from ..contracts.item import Item
from ..contracts.transform import StageContext, Transform
from ..core.errors import BadData
from ..core.limits import DEFAULT_LIMITS, Limits
from ..core.members import ARRAY_FIELDS, Need, fields_of, find_field, missing, spellings
from ..io.text import refuse_lfs_pointer

_NPY, _ZIP, _OLD_TORCH = b"\x93NUMPY", b"PK\x03\x04", b"\x80\x02\x8a\nl\xfc\x9cF"


@dataclass(frozen=True, repr=False)
class DecodeArrays(Transform):
    name = "decode_arrays"
    needs_samples = True
    fields: tuple[str, ...] = ()
    entry: str | None = None
    limits: Limits = dataclasses.field(default=DEFAULT_LIMITS, repr=False)

    def needs(self) -> tuple[Need, ...]:
        return tuple(Need(spellings(field)) for field in self.fields) or (Need(ARRAY_FIELDS),)

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        named = fields_of(value, ARRAY_FIELDS)
        chosen = [find_field(value, each) or each for each in self.fields]
        fields = chosen or [each for each in value if each in named or _is_array(value[each])]
        if not fields or any(field not in value for field in fields):
            raise missing(" and ".join(map(repr, fields)) or "array", value)
        for field in fields:
            data = value[field]
            value[field] = (
                [*map(self.decode, data)] if isinstance(data, list) else self.decode(data)
            )
        return value

    def decode(self, data: Any) -> Any:
        if not isinstance(data, bytes) or not _is_array(data):
            refuse_lfs_pointer(data)
            raise BadData(f"it is no .npy, .npz, .safetensors or .pt file: {repr(data)[:40]}")
        if data.startswith(_NPY):
            return _npy(data)
        if data.startswith(_ZIP):
            content = self._zip(data)
        else:
            content = _torch(data) if data.startswith(_OLD_TORCH) else safetensors.torch.load(data)
        if self.entry is None or not isinstance(content, dict):
            return content
        if self.entry not in content:
            raise BadData(f"the file has no entry {self.entry!r}, only {list(content)}")
        return content[self.entry]

    def _zip(self, data: bytes) -> Any:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            size = sum(member.file_size for member in archive.infolist())
            if size > self.limits.member_bytes:
                raise BadData(self.limits.refusal("member_bytes", f"it unpacks to {size:,} bytes"))
            names = archive.namelist()
            if any(name.endswith("/data.pkl") for name in names):
                return _torch(data)
            return {name.removesuffix(".npy"): _npy(archive.read(name)) for name in names}


def _is_array(data: Any) -> bool:
    if isinstance(data, list):
        return bool(data) and _is_array(data[0])
    if not isinstance(data, bytes):
        return False
    # safetensors starts with the length of its JSON header, in eight bytes.
    return data.startswith((_NPY, _ZIP, _OLD_TORCH)) or data[4:9] == b"\0\0\0\0{"


def _npy(data: bytes) -> torch.Tensor:
    file, npy = io.BytesIO(data), np.lib.format
    read_header = (
        npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
    )
    shape, fortran, dtype = read_header(file)
    if dtype.kind not in "biufc":
        raise BadData(f"the array holds {dtype}, not numbers (pickled objects are never loaded)")
    if math.prod(shape) * dtype.itemsize > len(data) - file.tell():
        raise BadData(f"the file is too short for an array of shape {shape}")
    flat = np.frombuffer(data, dtype, math.prod(shape), file.tell())
    array = flat.reshape(shape, order="F" if fortran else "C")
    return torch.from_numpy(array.astype(dtype.newbyteorder("="), order="C"))


def _torch(data: bytes) -> Any:
    try:
        content = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise BadData("the .pt file holds more than tensors, so it is not loaded") from None
    return content.detach() if isinstance(content, torch.Tensor) else content
