"""`ss.lookup`: any one sample of plain tars, by its number or its key."""

import bisect
import contextlib
import functools
import itertools
import operator
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.choices import Split
from ..core.concurrency import CancelScope
from ..core.errors import (
    BadData,
    ConfigError,
    SampleError,
    ShardError,
    check_int,
    check_positive,
    describe,
)
from ..core.limits import DEFAULT_LIMITS, Limits
from ..core.masking import mask
from ..io.listing import Spec, list_shards
from ..io.opening import Transport
from ..io.seekable import SeekableFile
from ..io.sorted_pairs import PAIR, SortedPairs, cached_file, mapped, write_sorted
from ..sources.tar.names import is_last_dot
from ..sources.tar.offsets import RUN, check_seekable, key_hash, read_sample, runs_of

_SHARDS_AT_ONCE, _KEPT_OPEN = 8, 128


def lookup(
    spec: Spec,
    *,
    split: Split = "first-dot",
    retries: int = Transport.retries,
    timeout: float = Transport.timeout,
    limits: Limits = DEFAULT_LIMITS,
) -> "Lookup":
    """A map-style dataset over plain tars, by number or by key. A sample takes one ranged read.

    The first use reads the shards, and keeps 48 bytes a sample in `~/.cache/streamshards`.
    `streamshards index --offsets` does so ahead of time. A missing key is a `KeyError`.

    Args:
        spec: Files, or URLs of HTTP or a store.
        split: As for `ss.shards`.
        retries: As for `ss.shards`.
        timeout: As for `ss.shards`.
        limits: As for `ss.shards`.

    Raises:
        ConfigError: A shard is a pipe or is compressed, or a key that is asked for is in several.

    Examples:
        >>> samples = ss.lookup("data/")
        >>> len(samples), samples[5] == samples["000005"]
        (8, True)
    """
    urls = [str(url) for url in dict.fromkeys(list_shards(spec, limits=limits))]
    for url in urls:
        check_seekable(url)
    transport = Transport(check_int("retries", retries, 0), check_positive("timeout", timeout))
    return Lookup(urls, is_last_dot(split), transport, limits)


class _Index(NamedTuple):
    tables: list[Path]  # the path of each shard's runs
    firsts: list[int]  # the number of each shard's first sample, and then the total


class Lookup:
    def __init__(
        self, urls: list[str], last_dot: bool, transport: Transport, limits: Limits
    ) -> None:
        self._urls, self._last_dot, self._transport, self._limits = (
            urls,
            last_dot,
            transport,
            limits,
        )
        self._open = functools.lru_cache(_KEPT_OPEN)(self._opened)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookup, (self._urls, self._last_dot, self._transport, self._limits)

    def __len__(self) -> int:
        return self._index.firsts[-1]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and bool(self._samples_of(key))

    def __getitem__(self, which: int | str) -> dict[str, Any]:
        if not isinstance(which, str):
            number = operator.index(which)
            if not -len(self) <= number < len(self):
                raise IndexError(f"there are {len(self):,} samples, so none has the number {which}")
            return self._sample(number % len(self))
        found = self._samples_of(which)
        if not found:
            example = f"; the first key is {self[0]['__key__']!r}" if len(self) else ""
            raise KeyError(f"no shard has the key {which!r}{example}")
        if len(found) > 1:
            shards = " and ".join(mask(sample["__url__"]) for sample in found)
            raise ConfigError(f"the key {which!r} is in several shards, such as {shards}; name one")
        return found[0]

    @functools.cached_property
    def _index(self) -> _Index:
        scope = CancelScope()

        def table_of(url: str) -> tuple[Path, int]:
            try:
                return runs_of(url, self._last_dot, self._transport, self._limits, scope)
            except (BadData, OSError) as error:
                raise ShardError(url, None, "lookup", describe(error), "Leave it out.") from None

        with ThreadPoolExecutor(_SHARDS_AT_ONCE) as pool, contextlib.ExitStack() as stack:
            stack.callback(scope.cancel)
            tables, counts = zip(*pool.map(table_of, self._urls))
        return _Index(list(tables), [0, *itertools.accumulate(counts)])

    @functools.cached_property
    def _numbers(self) -> SortedPairs:
        """The hash of each key, with the number of its sample."""

        def blocks() -> Iterator[Any]:
            for table, first in zip(*self._index):
                runs = mapped(table, RUN)
                runs = runs[np.unique(runs["number"], return_index=True)[1]]
                yield np.rec.fromarrays([runs["hash"], runs["number"] + first], PAIR)

        subject = "\n".join(map(os.path.dirname, self._index.tables))
        write = functools.partial(write_sorted, blocks())
        return SortedPairs(mapped(cached_file("keys", subject, ascii(self._index), write)))

    def _samples_of(self, key: str) -> list[dict[str, Any]]:
        """At most two. Keys of one hash are told apart by reading them."""
        samples = map(self._sample, self._numbers.lows_of(key_hash(key)))
        return list(itertools.islice((each for each in samples if each["__key__"] == key), 2))

    def _sample(self, number: int) -> dict[str, Any]:
        shard = bisect.bisect(self._index.firsts, number) - 1
        url, number = self._urls[shard], number - self._index.firsts[shard]
        try:
            file, runs = self._open(shard, os.getpid())
            first, stop = (bisect.bisect_left(runs["number"], n) for n in (number, number + 1))
            return read_sample(file, url, runs[first:stop], self._last_dot, self._limits)
        except (BadData, OSError) as error:
            raise SampleError(
                url, None, "lookup", describe(error), f"It is its sample {number}."
            ) from None

    def _opened(self, shard: int, _process: int) -> tuple[SeekableFile, Any]:
        """For each process, since no connection survives a fork."""
        runs = mapped(self._index.tables[shard], RUN)
        return SeekableFile(self._urls[shard], self._transport), runs
