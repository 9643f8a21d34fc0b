"""One batch through the user's function, and its columns as rows."""

import contextlib
import logging
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch

from ...core.errors import ConfigError, SampleError, StreamShardsError, describe
from ...core.global_generators import borrowed_globals, seed_globals
from ...core.masking import printable
from ...core.seeds import stable_hash
from ...sidecars.rows import Rows
from ..folder.journal import Results
from .column_types import ColumnTypes
from .options import RunOptions

log = logging.getLogger("streamshards")
ABSENT: Any = ...  # as a value, it leaves the column out of that sample's row
COUNT = "__count__"  # a column of lists of labels, which are counted and not stored
_MOST_FAILURES_AT_FIRST = 256


class JobFunction:
    """All that a job asks of its function. This one does nothing, for a sink that needs none."""

    uses_gpu = False  # so Ray gives its actor one

    @property
    def types(self) -> Mapping[str, Any]:
        """The columns that every Parquet table has. It is read after `load`."""
        return {}

    def __call__(self, batch: Any) -> Mapping[str, Any]:
        """Columns, each with a value or an exception for each sample."""
        return {}

    def check(self) -> None:
        """Is called before any output is taken away, and raises if it could not be made again."""

    def load(self) -> None:
        """Is called once in each process that has work."""

    def close(self) -> None:
        """Is called at the end, also if `load` was not."""


class UserFunction(JobFunction):
    """Any callable. It may have any of the members of a `JobFunction`."""

    def __init__(self, fn: Callable[[Any], Mapping[str, Any]]) -> None:
        self._fn, self.uses_gpu = fn, getattr(fn, "uses_gpu", True)
        for hook in ("check", "load", "close"):
            if method := getattr(fn, hook, None):
                setattr(self, hook, method)

    @property
    def types(self) -> Mapping[str, Any]:
        return getattr(self._fn, "types", {})

    def __call__(self, batch: Any) -> Mapping[str, Any]:
        return self._fn(batch)


class Caller:
    """Calls the function for one process. A batch that runs out of memory is halved."""

    def __init__(self, function: JobFunction, options: RunOptions, takes_bytes: bool) -> None:
        self.function, self.is_alone = function, options.concurrency == 1
        self.types: ColumnTypes | None = None
        # Until the function has done one sample, it may be at fault for all that it skips.
        self.has_worked = False
        self._seed, self._takes_bytes, self._failures = options.seed, takes_bytes, 0

    def __call__(self, batch: Any, shard: str) -> Results:
        seed = stable_hash(self._seed, shard)
        if isinstance(batch, dict):
            batch["__seed__"] = seed
        results = self._call(batch, seed)
        self.has_worked |= bool(results.rows)
        self._failures += len(results.skipped)
        if not self.has_worked and results.skipped and self._failures >= _MOST_FAILURES_AT_FIRST:
            stage, reason = list(results.skipped.values())[-1]
            raise StreamShardsError(
                f"the first {self._failures} samples all failed, so the job stops and records "
                f"none of them. The last, in stage {stage}: {reason}"
            )
        return results

    def _call(self, batch: Any, seed: int) -> Results:
        keys = keys_of(batch)
        try:
            with seeded(stable_hash(seed, *keys)) if self.is_alone else contextlib.nullcontext():
                columns = self.function(batch)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        else:
            return self._results(columns, keys)
        # Outside the handler, whose traceback holds the memory of the failed call.
        torch.cuda.empty_cache()
        if len(keys) == 1:
            return Results({}, {keys[0]: ("model", "it runs out of memory even alone")})
        log.warning("out of memory on %d samples; trying halves. Lower the batch size", len(keys))
        halves = slice(len(keys) // 2), slice(len(keys) // 2, None)
        first, second = (self._call(_part(batch, half, len(keys)), seed) for half in halves)
        return Results(first.rows | second.rows, first.skipped | second.skipped)

    def _results(self, columns: Any, keys: list[str]) -> Results:
        if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
            raise ConfigError(
                f"the function must return a dict of columns, not {reprlib.repr(columns)}"
            )
        given = {name: _by_key(name, column, keys) for name, column in columns.items()}
        skipped: dict[str, tuple[str, str]] = {}
        for key, value in (pair for column in given.values() for pair in column):
            if isinstance(value, SampleError):
                skipped.setdefault(key, (value.stage, value.reason))
            elif isinstance(value, Exception):
                skipped.setdefault(key, ("annotate", printable(describe(value))))
        rows: Rows = {key: {} for key in keys if key not in skipped}
        for name, column in given.items():
            kept = {key: value for key, value in column if key in rows and value is not ABSENT}
            values = [_plain(value, name, self._takes_bytes) for value in kept.values()]
            if self.types and not name.startswith("__"):
                values = self.types.conformed(name, list(kept.values()), values)
            for key, value in zip(kept, values):
                rows[key][name] = value
        return Results(rows, skipped)


def size_of(batch: Any) -> int:
    return len(batch if isinstance(batch, list) else keys_of(batch))


def keys_of(batch: Any) -> list[str]:
    if isinstance(batch, Mapping) and isinstance(batch.get("__key__"), list):
        return list(map(str, batch["__key__"]))
    if isinstance(batch, list) and all(isinstance(s, Mapping) and "__key__" in s for s in batch):
        return [str(sample["__key__"]) for sample in batch]
    raise ConfigError(
        "a job needs batches that are dicts with a list of __key__, or lists of samples that have "
        f"one, and this pipeline gives a {type(batch).__name__} without them"
    )


def first_of(batch: Any, count: int) -> Any:
    size = size_of(batch)
    return batch if size <= count else _part(batch, slice(count), size)


def is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    with contextlib.ExitStack() as borrowed:
        borrowed.enter_context(borrowed_globals())
        seed_globals(seed)
        for kind in ("cuda", "xpu"):
            if (gpus := getattr(torch, kind)).is_initialized():
                devices = range(gpus.device_count())
                borrowed.enter_context(torch.random.fork_rng(devices, device_type=kind))
                gpus.manual_seed_all(seed)
        if torch.mps.is_available():
            borrowed.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        yield


def _part(value: Any, half: slice, size: int) -> Any:
    if isinstance(value, Mapping):
        return {name: _part(inner, half, size) for name, inner in value.items()}
    is_column = isinstance(value, list) or getattr(value, "ndim", 0) > 0
    return value[half] if is_column and len(value) == size else value


def _by_key(name: str, column: Any, keys: list[str]) -> list[tuple[str, Any]]:
    if type(column) is list and len(column) == len(keys):  # the usual one, for each sample served
        return list(zip(keys, column))
    is_column = isinstance(column, Sized) and getattr(column, "ndim", 1) > 0
    if not is_column or isinstance(column, str | bytes | Mapping | set) or len(column) != len(keys):
        raise ConfigError(
            f"the column {name!r} must have a value for each of the batch's {len(keys)} "
            f"samples, and it is {reprlib.repr(column)}"
        )
    if isinstance(column, torch.Tensor):
        column = column.cpu()  # in one copy, and not one for each sample
    elif isinstance(getattr(column, "dtype", None), np.dtype):
        column = np.asanyarray(column)  # a Series would hand its values out without their dtype
    return list(zip(keys, column))


def _plain(value: Any, column: str, takes_bytes: bool) -> Any:
    """As it would come back from JSON."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return _plain(value.tolist(), column, takes_bytes)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str):
        return str.__str__(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, bytes | bytearray):
        if takes_bytes:
            return bytes(value)
    elif isinstance(value, Mapping):
        return {str(name): _plain(inner, column, takes_bytes) for name, inner in value.items()}
    elif isinstance(value, Sequence):
        return [_plain(inner, column, takes_bytes) for inner in value]
    raise ConfigError(
        f"the column {column!r} holds a {type(value).__name__}. A value must be text, a number, "
        'None, an array, or a list or dict of those, and with format="parquet" may be bytes'
    )
