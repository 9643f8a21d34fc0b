"""One batch through the user's function, and its columns as rows."""

import contextlib
import logging
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch

from ..core.errors import ConfigError, SampleError, describe
from ..core.global_generators import borrowed_globals, seed_globals
from ..core.masking import printable
from ..core.seeds import stable_hash
from ..sidecars.rows import Rows
from .journal import Results

log = logging.getLogger("streamshards")
ABSENT: Any = ...  # as a value, it leaves the column out of that sample's row
COUNT = "__count__"  # a column of lists of labels, which are counted and not stored


def keys_of(batch: Any) -> list[str]:
    if isinstance(batch, Mapping) and isinstance(batch.get("__key__"), list):
        return list(map(str, batch["__key__"]))
    if isinstance(batch, list) and all(isinstance(s, Mapping) and "__key__" in s for s in batch):
        return [str(sample["__key__"]) for sample in batch]
    raise ConfigError(
        "a job needs batches that are dicts with a list of __key__, or lists of samples that have "
        f"one, and this pipeline gives a {type(batch).__name__} without them"
    )


def call(fn: Callable[[Any], Any], batch: Any, seed: int | None) -> Results:
    """A batch that runs out of memory is halved. With a `seed`, the global generators are set."""
    keys = keys_of(batch)
    try:
        with contextlib.nullcontext() if seed is None else seeded(stable_hash(seed, *keys)):
            columns = fn(batch)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    else:
        return _results(columns, keys)
    # Outside the handler, whose traceback holds the memory of the failed call.
    torch.cuda.empty_cache()
    if len(keys) == 1:
        return Results({}, {keys[0]: ("model", "it runs out of memory even alone")})
    log.warning("out of memory on %d samples; trying halves. Lower the batch size", len(keys))
    halves = slice(len(keys) // 2), slice(len(keys) // 2, None)
    first, second = (call(fn, _part(batch, half, len(keys)), seed) for half in halves)
    return Results(first.rows | second.rows, first.skipped | second.skipped)


def first_of(batch: Any, count: int) -> Any:
    size = len(keys_of(batch))
    return batch if size <= count else _part(batch, slice(count), size)


def stored_part(rows: Rows) -> Rows:
    return {
        key: {name: value for name, value in row.items() if not name.startswith("__")}
        for key, row in rows.items()
    }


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


def _results(columns: Any, keys: list[str]) -> Results:
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
        raise ConfigError(
            f"the function must return a dict of columns, not {reprlib.repr(columns)}"
        )
    results = Results({key: {} for key in keys}, {})
    for name, column in columns.items():
        values = column.tolist() if isinstance(column, torch.Tensor | np.ndarray) else column
        is_column = isinstance(values, Sized) and not isinstance(
            values, str | bytes | Mapping | set
        )
        if not is_column or len(values) != len(keys):
            raise ConfigError(
                f"the column {name!r} must have a value for each of the batch's {len(keys)} "
                f"samples, and it is {reprlib.repr(values)}"
            )
        for key, value in zip(keys, values):
            if isinstance(value, SampleError):
                results.skipped.setdefault(key, (value.stage, value.reason))
            elif isinstance(value, Exception):
                results.skipped.setdefault(key, ("annotate", printable(describe(value))))
            elif value is not ABSENT:
                results.rows[key][name] = _plain(value, name)
    for key in results.skipped:
        del results.rows[key]
    return results


def _plain(value: Any, column: str) -> Any:
    """As it would come back from JSON."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return _plain(value.tolist(), column)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str):
        return str.__str__(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, Mapping):
        return {str(name): _plain(inner, column) for name, inner in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return [_plain(inner, column) for inner in value]
    raise ConfigError(
        f"the column {column!r} holds a {type(value).__name__}. A value must be text, a number, "
        "None, an array, or a list or dict of those"
    )
