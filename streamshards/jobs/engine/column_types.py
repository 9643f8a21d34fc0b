"""One type for a column in all the Parquet files of a folder."""

import contextlib
import math
import reprlib
import types
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...core.errors import ConfigError, import_extra
from ...io.content_digests import digest
from ...sidecars.names import RECORDS
from ..folder.folder import Folder

_PLAIN = {str: "string", int: "int64", float: "double", bool: "bool", bytes: "binary"}


class ColumnTypes:
    """A type is declared in `types`, or is the first dtype that the column comes with.

    The folder records it, for other ranks and later runs. `dict` stands for JSON text.
    """

    def __init__(self, declared: Mapping[str, Any], folder: Folder) -> None:
        self._arrow, self._folder = import_extra("pyarrow", "parquet"), folder
        self._is_older, self._records = folder.job.is_older, folder.path / RECORDS / "types"
        self._recorded: dict[str, Any] = {}
        self._seen: set[str] = set()
        if not isinstance(declared, Mapping):
            raise ConfigError(f"types must be a dict of columns and types, not {declared!r}")
        self._declared = {name: self._parsed(name, kind) for name, kind in declared.items()}
        self._read_records()
        for name, kind in self._declared.items():
            if kind not in (dict, None) and not self._is_older:
                self._record(name, kind)

    def known(self) -> dict[str, Any]:
        """The columns that every table has."""
        self._read_records()
        return self._declared | dict(sorted(self._recorded.items()))

    def conformed(self, name: str, given: list[Any], values: list[Any]) -> list[Any]:
        """`values` as the column's type holds them. `given` is how the function gave them."""
        if self._is_older or self._declared.get(name) is dict:
            return values
        own = self._common_type(given)
        if own is not None and name not in self._recorded:
            self._read_records()
            if name not in self._recorded:
                self._record(name, own)
        kind, arrow = self._recorded.get(name), self._arrow
        if kind is None or (own is not None and kind == own):
            return values
        if kind == arrow.string() and all(isinstance(each, str | None) for each in values):
            return values  # even with half a surrogate pair, which is stored as JSON text
        with contextlib.suppress(arrow.ArrowException, ValueError, TypeError, OverflowError):
            held = list(arrow.array(values, kind).to_pylist())
            if held == values or (
                (own is None or name in self._declared) and _is_near(held, values)
            ):
                return held
        cause = "types says so" if name in self._declared else "it first came so"
        raise ConfigError(
            f"the column {name!r} is {kind} in all files, since {cause}, and that cannot hold "
            f"{reprlib.repr(values)}. Return one dtype, or name a type that holds all in the "
            "function's types, such as np.uint64 or list[np.float16], and use another folder"
        )

    def _parsed(self, name: str, kind: Any) -> Any:
        arrow, origin, inner = self._arrow, typing.get_origin(kind), typing.get_args(kind)
        if self._is_older and kind not in (str, int, float, bool, list[str], dict):
            return None  # 0.2.0 passed over it
        if origin in (types.UnionType, typing.Union) and inner[1:] == (type(None),):
            return self._parsed(name, inner[0])
        if kind in (dict, list) or origin is dict:
            return dict
        if origin is list:
            return dict if (each := self._parsed(name, inner[0])) is dict else arrow.list_(each)
        if isinstance(kind, arrow.DataType):
            return kind
        if isinstance(kind, type) and kind in _PLAIN:
            return arrow.type_for_alias(_PLAIN[kind])
        with contextlib.suppress(TypeError):
            if kind is not None and (found := self._of_dtype(kind)) is not None:
                return found
        raise ConfigError(
            f"types has {kind!r} for {name!r}. A type is str, int, float, bool, bytes, dict, a "
            "dtype of numbers, a list[...] of one of those, or a type of pyarrow"
        )

    def _of_dtype(self, dtype: Any) -> Any:
        if isinstance(dtype, torch.dtype):
            name = str(dtype).removeprefix("torch.")
            # Parquet has no bfloat16 and no float8, and float32 holds them exactly.
            dtype = name if hasattr(np, name) or not dtype.is_floating_point else "float32"
        return self._arrow.from_numpy_dtype(dtype) if np.dtype(dtype).kind in "biuf" else None

    def _type_of(self, value: Any) -> Any:
        if isinstance(value, bytes | bytearray):
            return self._arrow.binary()
        if isinstance(value, list | tuple):
            kind, depth = self._common_type(value), 1
        elif isinstance(value, torch.Tensor | np.ndarray | np.generic):
            kind, depth = self._of_dtype(value.dtype), value.ndim
        else:
            return None
        for _ in range(depth if kind is not None else 0):
            kind = self._arrow.list_(kind)
        return kind

    def _common_type(self, values: Any) -> Any:
        kinds = set()
        for value in values:
            if value is not None and not (isinstance(value, list | tuple) and not value):
                kinds.add(self._type_of(value))
                if None in kinds or len(kinds) > 1:
                    return None
        return next(iter(kinds), None)

    def _record(self, name: str, kind: Any) -> None:
        if self._note(name, kind):
            data = self._arrow.schema([(name, kind)]).serialize().to_pybytes()
            with self._folder.writing():
                (self._records / f"{self._folder.job.digest}.{digest(data)}").write(data)

    def _read_records(self) -> None:
        for path in self._records.visible_files():
            if path.name.startswith(self._folder.job.digest) and path.name not in self._seen:
                (field,) = self._arrow.ipc.read_schema(self._arrow.py_buffer(path.read()))
                self._note(field.name, field.type)
                self._seen.add(path.name)

    def _note(self, name: str, kind: Any) -> bool:
        """Whether the column is new."""
        is_new = name not in self._recorded
        if (known := self._recorded.setdefault(name, kind)) != kind:
            raise ConfigError(
                f"the column {name!r} is both {known} and {kind} in {self._folder.path}. Give it "
                "one type in the function's types, and name another folder"
            )
        return is_new


def _is_near(held: Any, value: Any) -> bool:
    """Floats may be rounded to their type, and nothing else may change."""
    if isinstance(held, list) and isinstance(value, list):
        return len(held) == len(value) and all(map(_is_near, held, value))
    if isinstance(held, dict) and isinstance(value, dict):
        return held.keys() == value.keys() and all(_is_near(held[x], value[x]) for x in held)
    if isinstance(held, float) and isinstance(value, float):
        return math.isclose(held, value, rel_tol=1e-3, abs_tol=1e-7)
    return bool(held == value)
