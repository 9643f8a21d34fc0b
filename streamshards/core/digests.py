"""Short digests that tell one run's data and settings from another's."""

import contextlib
import copyreg
import dis
import hashlib
import itertools
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

# Of a longer sequence, only this many evenly spaced entries count.
_MOST_ENTRIES = 4096
_MUTATORS = {"append", "appendleft", "add", "extend", "put", "write"}


class Identity(NamedTuple):
    """Of an origin's data. A resume raises if `sure` differs, and warns if `likely` does."""

    sure: str = ""
    likely: str = ""
    # Of a list of shards only: digests of it in several forms, and two texts for messages.
    resolved: str = ""
    names: str = ""
    sorted_names: str = ""
    pairing: str = ""
    shards: str = ""
    place: str = ""


def digest_of(values: Iterable[Any]) -> str:
    """Of values whose `repr` is the same in every run."""
    return hashlib.blake2b(ascii(list(values)).encode(), digest_size=8).hexdigest()


def spread_over(entries: Sequence[Any]) -> Iterator[Any]:
    count = len(entries)
    return map(entries.__getitem__, range(0, count, -(-count // _MOST_ENTRIES) or 1))


def sample_marks(sample: Any) -> tuple[Any, Any]:
    """What tells a sample from others: its key, text and integers, and then what may be random."""
    if isinstance(sample, Mapping):
        if "__key__" in sample:
            return str(sample["__key__"]), None
        sample = [value for _, value in sorted(sample.items(), key=lambda pair: str(pair[0]))]
    sure: list[Any] = []
    likely: list[Any] = []
    for value in sample[:16] if isinstance(sample, list | tuple) else [sample]:
        (sure if isinstance(value, str | bytes | int) else likely).append(_glimpse(value))
    return sure, likely


def _glimpse(value: Any) -> Any:
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.reshape(-1)[:8].tolist() if value.dtype != object else None
    if isinstance(value, str | bytes):
        return len(value), value[:64], value[-64:]
    if isinstance(value, list | tuple):
        return [_glimpse(each) for each in value[:8]]
    return value if isinstance(value, int | float) else None


def settings_of(thing: Any, *methods: str) -> list[Any]:
    """All that a function or an object carries with it, but for code and global variables.

    What the function or these methods assign to is left out: that is a counter or something
    loaded late, and no setting.
    """
    seen: dict[int, Any] = {}

    def walk(value: Any, methods: Sequence[str] = ("__call__",)) -> Any:
        if value is None or isinstance(value, str | bytes | int | float):
            return value
        if isinstance(value, type | types.ModuleType):
            return value.__name__
        if id(value) in seen:
            return "again"
        seen[id(value)] = value
        try:
            return opened(value, methods)
        finally:
            del seen[id(value)]

    def opened(value: Any, methods: Sequence[str]) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            return str(value.dtype), tuple(value.shape), walk(_entries(value))
        if isinstance(value, list | tuple):
            return len(value), digest_of(map(walk, spread_over(value)))
        if isinstance(value, set | frozenset):
            return sorted(ascii(walk(each)) for each in value)
        if isinstance(value, dict):
            return walk(list(value.items()))
        if isinstance(value, types.FunctionType):
            return value.__qualname__, [walk(each) for each in _captured(value)]
        if isinstance(value, types.MethodType):
            return value.__qualname__, walk(value.__self__, [value.__name__])
        try:
            reducer = copyreg.dispatch_table.get(type(value))  # as for a compiled pattern
            parts: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # as for a lock or an open file, which cannot be pickled
            return type(value).__name__
        if isinstance(parts, str):
            return parts
        arguments, state, entries = parts[1], [*parts, None][2], parts[3:5]
        if isinstance(state, dict):
            changed = {name for each in methods for name in _assigned(getattr(value, each, None))}
            state = {name: state[name] for name in sorted(state.keys() - changed, key=str)}
        return walk(arguments), walk(state), [walk(list(each or ())) for each in entries]

    if isinstance(thing, types.FunctionType):
        return [walk(each) for each in _captured(thing)]
    if isinstance(thing, type | types.BuiltinFunctionType):
        return []
    return [walk(thing, methods or ["__call__"])]


def constants_of(function: Any) -> list[Any]:
    """The names, operators and plain values in a function's own code, and in its globals."""
    if not isinstance(function, types.FunctionType):
        return []
    code, plain = function.__code__, (str, int, float, tuple, set, frozenset)
    found = (function.__globals__.get(name) for name in code.co_names)
    constants = (each for each in code.co_consts if each is not function.__doc__)
    # Both ends of a comparison stay the same when `<` becomes `>=`, or `is` becomes `is not`.
    steps = (x for x in dis.get_instructions(code) if x.opname.endswith(("_OP", "_NOT")))
    operators = " ".join(f"{step.opname} {step.argrepr or step.arg}" for step in steps)
    values = code.co_names, operators, *constants, *found
    return settings_of([each for each in values if isinstance(each, plain)])


def _entries(array: Any) -> list[Any]:
    flat = array.reshape(-1)
    return list(flat[:: -(-len(flat) // _MOST_ENTRIES) or 1].tolist())


def _captured(function: types.FunctionType) -> list[Any]:
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    changed = _assigned(function)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            values += [] if name in changed else [cell.cell_contents]
    return values


def _assigned(function: Any) -> set[str]:
    """The captured variables and the attributes that its code assigns or appends to."""
    code = getattr(function, "__code__", None)
    steps = list(dis.get_instructions(code)) if code else []
    return {
        step.argval
        for step, following in itertools.pairwise(steps)
        if step.opname in ("STORE_ATTR", "STORE_DEREF")
        or (step.opname in ("LOAD_ATTR", "LOAD_DEREF") and str(following.argval) in _MUTATORS)
    }
