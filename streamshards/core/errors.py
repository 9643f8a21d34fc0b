"""Every error that the library raises, and the checks of arguments."""

import errno
import importlib
import numbers
import os
from types import ModuleType
from typing import Any, NamedTuple

from .masking import mask, printable, shortened
from .urls import is_shard_name, is_table_name, local_path

# Messages quote the data, which may be of any size.
_LONGEST_MESSAGE, _LONGEST_REASON, _LONGEST_KEY = 8000, 1500, 500


class StreamShardsError(Exception):
    """The base of this library's errors, but for the TypeError of an unknown `len`."""

    def __str__(self) -> str:
        return shortened(super().__str__(), _LONGEST_MESSAGE)


class ConfigError(StreamShardsError, ValueError):
    """An argument or a chain of stages that cannot work."""


class StateError(StreamShardsError, ValueError):
    """A position that cannot be saved or resumed rightly."""


class FixedLayoutError(StateError):
    """A state that is sound, but resumes only on the world size that saved it."""


class BrokenPromiseError(StateError):
    """An operator that does not do what `elastic=True` says."""


class Skip(NamedTuple):
    """What was left out and why. `key` is None for a whole shard."""

    url: str
    key: str | None
    stage: str
    reason: str


class DataError(StreamShardsError):
    """A fault at a known place in the data. Raised as such, it is one that `on_error` never skips.

    Attributes:
        url: The shard, with its secrets masked.
        key: The sample's, or None for a whole shard.
        stage: Where it was met.
        reason: What is wrong.
        remedy: What to do about it.
    """

    def __init__(self, url: str, key: str | None, stage: str, reason: str, remedy: str) -> None:
        reason = shortened(printable(mask(reason, url)), _LONGEST_REASON)
        super().__init__(mask(url), key, stage, reason, remedy)
        self.url: str = self.args[0]
        self.key = key
        self.stage = stage
        self.reason: str = self.args[3]
        self.remedy = remedy

    def __str__(self) -> str:
        sample = "" if self.key is None else f", key {shortened(repr(self.key), _LONGEST_KEY)}"
        place = f"{printable(self.url)}{sample}, stage {self.stage}"
        return f"{place}: {self.reason.rstrip('.')}. {self.remedy}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def record(self) -> Skip:
        return Skip(self.url, self.key, self.stage, self.reason)


class SampleError(DataError):
    """One bad sample, which `on_error="skip"` leaves out."""


class ShardError(DataError):
    """A shard that cannot be read to its end, which `on_error="skip-shards"` leaves behind."""


class BadData(Exception):
    """Raised where only the cause is known. The caller adds the shard, key and stage."""


class MalformedData(BadData):
    """The bytes arrived, but are not what the format has at that place."""


_OF_THIS_MACHINE = {
    errno.ENOSPC,
    errno.EROFS,
    errno.EDQUOT,
    errno.EFBIG,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
}


def is_local_fault(error: BaseException | None) -> bool:
    """A lack of memory, disk or descriptors. The data is not at fault, so it is never skipped."""
    if isinstance(error, OSError) and error.errno in _OF_THIS_MACHINE:
        return True
    if isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error):
        return True  # torch has no class of error for it
    return error is not None and (isinstance(error, MemoryError) or is_local_fault(error.__cause__))


def local_fault(url: str, key: str | None, stage: str, reason: str) -> DataError:
    remedy = "This machine is at fault and not the data, so on_error does not skip this."
    return DataError(url, key, stage, reason, remedy)


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, BadData) else f"{type(error).__name__}: {error}"


def bad_sample(url: str, key: str | None, stage: str, reason: str) -> SampleError:
    return SampleError(url, key, stage, reason, 'To leave bad samples out, pass on_error="skip".')


def broken_shard(url: str, reason: str) -> ShardError:
    remedy = 'Mend the shard, or pass on_error="skip-shards" to go on without the rest of it.'
    if (path := local_path(url)) is not None and not os.path.lexists(path):
        if not os.path.isdir(folder := os.path.dirname(path) or "."):
            reason, remedy = f"there is no folder {folder}", "Check the path."
        elif not (is_shard_name(path) or is_table_name(path)):
            reason, remedy = "there is no such file or folder", "Check the path."
    return ShardError(url, None, "read", reason, remedy)


def check_int(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def check_positive(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < float("inf"):
        raise ConfigError(f"{name} must be a number above 0, not {value!r}")
    return float(value)


def check_choice(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise ConfigError(f"{name} must be callable, not {value!r}")


def check_names(name: str, values: Any) -> tuple[str, ...]:
    """One field name or several, as a tuple."""
    names = tuple(values) if isinstance(values, list | tuple | set | frozenset) else (values,)
    if not all(isinstance(each, str) and each for each in names):
        raise ConfigError(f"{name} takes field names, not {values!r}")
    return names


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{module} cannot be imported ({error}). Install streamshards with its '{extra}' "
            f"extra: pip install '.[{extra}]' in a clone"
        ) from error
