"""The `decode` stage, which reads each member as its extension says."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from ..contracts.item import Item
from ..contracts.transform import StageContext, Transform
from ..core.errors import BadData, describe, is_local_fault
from ..core.limits import DEFAULT_LIMITS, Limits
from ..core.members import ARRAY_FIELDS, JSON_FIELDS, NUMBER_FIELDS, PLAIN_TEXT_FIELDS, kind_of
from ..io.compression import gunzip
from ..io.text import decode_text, parse_json
from .arrays import DecodeArrays
from .containers import map_tensors

_KNOWN = frozenset((*PLAIN_TEXT_FIELDS, *JSON_FIELDS, *NUMBER_FIELDS, *ARRAY_FIELDS))


@dataclass(frozen=True, repr=False)
class Decode(Transform):
    name = "decode"
    needs_samples = True
    handles_rows = True
    limits: Limits = dataclasses.field(default=DEFAULT_LIMITS, repr=False)

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        for field, data in value.items():
            name = str(field).lower()
            if isinstance(data, bytes) and (kind := kind_of(name.removesuffix(".gz"))) in _KNOWN:
                try:
                    data = gunzip(data, kind, self.limits) if name.endswith(".gz") else data
                    value[field] = self._decoded(kind, data)
                except Exception as error:
                    if is_local_fault(error):
                        raise
                    raise BadData(f"its {field} member: {describe(error)}") from error
        return value

    def _decoded(self, kind: str, data: bytes) -> Any:
        if kind in PLAIN_TEXT_FIELDS:
            return decode_text(data)
        if kind in JSON_FIELDS:
            return parse_json(data, self.limits)
        if kind in NUMBER_FIELDS:
            return int(decode_text(data))
        tensors = DecodeArrays(limits=self.limits).decode(data)
        return map_tensors(tensors, torch.Tensor.numpy) if kind in ("npy", "npz") else tensors
