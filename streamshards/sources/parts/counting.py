"""A user's source, which is sought in by counting samples."""

import contextlib
import inspect
import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...contracts.node import unknown_length
from ...contracts.source import Source
from ...core.errors import (
    ConfigError,
    broken_shard,
    check_int,
    describe,
    is_local_fault,
    local_fault,
)
from ...core.masking import mask, without_credentials
from ...core.seeds import stable_hash
from ...core.urls import ShardUrl, stem
from .seeking import Entries, Entry, JobSource, PartRequest, SeekingSource, check_count

# A state has at most this many digests of fingerprints, each for a stretch of parts.
_MOST_DIGESTS = 32


class SizedSample(dict[str, Any]):
    """A sample that saved states know by `size`, and not by the bytes that it has gained since."""

    size: int


class CountingSource(SeekingSource):
    def __init__(self, source: Source) -> None:
        if not isinstance(source, Source):
            raise ConfigError(f"ss.source takes an instance of an ss.Source, not {source!r}")
        self.source, self._name = source, type(source).__name__
        try:
            inspect.signature(source.read).bind("part", 0)
        except TypeError:
            raise ConfigError(f"{self._name}.read() must take a part and a start") from None
        self._counts: dict[int, int] = {}
        parts = source.parts()
        unordered = isinstance(parts, set | frozenset | str | bytes)
        self._parts = [] if unordered or not isinstance(parts, Iterable) else list(parts)
        if not self._parts:
            raise ConfigError(
                f"{self._name}.parts() must give one or more names in a fixed order, "
                f"not {reprlib.repr(parts)}"
            )
        self.urls = [ShardUrl(self._text_of(part, "parts")) for part in self._parts]
        listing = without_credentials("\n".join(self.urls))
        self._listing = f"{stable_hash(listing):016x}"

    def __repr__(self) -> str:
        return f"source(<{self._name}>)"

    def entries(self, request: PartRequest, cleanup: contextlib.ExitStack) -> Entries:
        url, start = str(self.urls[request.part]), request.cursor[1]
        try:
            samples = self.source.read(self._parts[request.part], start)
            if isinstance(samples, Mapping) or not isinstance(samples, Iterable):
                raise self._refusal("returns", samples, url)
            cleanup.callback(getattr(samples, "close", lambda: None))
            number = start - 1
            for number, sample in enumerate(samples, start):
                request.scope.check()
                if not isinstance(sample, dict | Exception):
                    raise self._refusal("yields", sample, url)
                if request.wanted is None or request.wanted(number, number):
                    yield _entry(sample, number, url)
        except ConfigError:
            raise
        except Exception as error:
            if is_local_fault(error):
                raise local_fault(url, None, "read", describe(error)) from error
            failure = broken_shard(url, describe(error))
            failure.__cause__ = error
            yield failure
        else:
            check_count(
                url, self._counts.get(request.part), number + 1, f"mend {self._name}.count()"
            )

    def part_at(self, number: int) -> Any:
        return self._parts[number]

    def fingerprint(self, part: Any) -> object:
        return self.source.fingerprint(part)

    def for_job(self, known: Sequence[str], is_older: bool) -> SeekingSource:
        return self.source.for_job(known, is_older) if isinstance(self.source, JobSource) else self

    def count_at(self, part: int) -> int:
        count = self.source.count(self._parts[part])
        if count is None:
            raise unknown_length(f"{self._name}.count() gives no count of {mask(self.urls[part])}")
        self._counts[part] = check_int(f"{self._name}.count()", count, 0)
        return self._counts[part]

    def identity(self) -> dict[str, Any]:
        return {"parts": self._listing, "fingerprints": self._fingerprints()}

    def namesakes_before(self, part: int) -> int:
        return part  # the default keys are the same in every part

    def _fingerprints(self) -> dict[str, str]:
        if type(self.source).fingerprint is Source.fingerprint:
            return {}
        texts = list(map(self._fingerprint, self._parts))
        size = -(-len(texts) // _MOST_DIGESTS)
        more = f" or one of the next {size - 1}" if size > 1 else ""
        return {
            f"part {n} ({stem(self.urls[n])}){more}": f"{stable_hash(*texts[n : n + size]):016x}"
            for n in range(0, len(texts), size)
        }

    def _fingerprint(self, part: Any) -> str:
        try:
            value = self.source.fingerprint(part)
        except OSError:  # reading will meet the same fault, and `on_error` judges it there
            value = "unreadable"
        return self._text_of(value, "fingerprint")

    def _text_of(self, value: Any, method: str) -> str:
        text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
        if " object at 0x" in text:
            raise ConfigError(
                f"{self._name}.{method}() gives {text}, whose text differs from run to run"
            )
        return text

    def _refusal(self, verb: str, value: Any, url: str) -> ConfigError:
        return ConfigError(
            f"{self._name}.read() must yield dicts and exceptions, but for {mask(url)} it {verb} "
            f"{reprlib.repr(value)} of type {type(value).__name__}"
        )


def _entry(sample: dict[str, Any] | Exception, number: int, url: str) -> Entry:
    entry = Entry(number, str(number), None)
    entry.cursor = 0, number, 0
    if isinstance(sample, Exception):
        entry.problem = sample
    else:
        entry.sample = {"__key__": entry.key, "__url__": url, **sample}
        entry.key = str(entry.sample["__key__"])
        entry.size = sample.size if isinstance(sample, SizedSample) else size_of(sample)
    return entry


def size_of(sample: dict[str, Any]) -> int:
    return sum(map(_bytes_of, sample.values()))


def _bytes_of(value: Any) -> int:
    return len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", 0)
