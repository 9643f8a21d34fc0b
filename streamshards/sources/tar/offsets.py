"""Where each sample of a plain tar lies, and the reading of one sample from there."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...core.concurrency import CancelScope
from ...core.errors import BadData, ConfigError
from ...core.limits import Limits
from ...core.masking import mask
from ...core.url_identity import url_identity
from ...core.urls import local_path
from ...io.opening import Transport
from ...io.seekable import SeekableFile, is_seekable
from ...io.sorted_pairs import cached_file, hash_of, mapped
from .headers import Link
from .links import Links
from .names import split_name
from .reader import TarReader

# A run is a stretch of neighbouring members with one key. In a sorted shard it is a whole sample.
RUN = np.dtype([("number", "<u8"), ("hash", "<u8"), ("start", "<u8"), ("stop", "<u8")])
_END_MARKER = bytes(1024)


def key_hash(key: str) -> int:
    return int.from_bytes(hash_of(key)[:8], "little")


def runs_of(
    url: str, last_dot: bool, transport: Transport, limits: Limits, scope: CancelScope
) -> tuple[Path, int]:
    """A table of the shard's runs by sample, made anew if it changes, and the number of samples."""
    check_seekable(url)
    with SeekableFile(url, transport, scope) as file:
        size, version = file.size, file.head().version

    def write(out: Any) -> None:
        try:
            found = list(_starts(url, last_dot, transport, limits, scope))
        except OSError as error:  # of the shard, and not of the cache
            raise BadData(str(error)) from error
        numbers: dict[str, int] = {}
        runs = [
            (numbers.setdefault(key, len(numbers)), key_hash(key), start, stop)
            for (key, start), (_, stop) in zip(found, [*found[1:], ("", size)])
        ]
        out.write(np.array(sorted(runs), RUN).tobytes())

    path = local_path(url)
    subject = os.path.realpath(path) if path else url_identity(url)
    table = cached_file("offsets", f"{subject} {last_dot}", f"{size} {version}", write)
    numbers = mapped(table, RUN)["number"]
    return table, int(numbers[-1]) + 1 if len(numbers) else 0


def check_seekable(url: str) -> None:
    if not is_seekable(url):
        raise ConfigError(f"{mask(url)} is a pipe, in which one sample cannot be read alone")


def _starts(
    url: str, last_dot: bool, transport: Transport, limits: Limits, scope: CancelScope
) -> Iterator[tuple[str, int]]:
    with contextlib.closing(transport.open(url, 0, scope)) as stream:
        tar, previous = TarReader(stream, limits), None
        for name, offset, _, _ in tar:
            if tar.compressed:
                raise ConfigError(
                    f"{mask(url)} is compressed, so one sample cannot be read alone; unpack it to "
                    "a plain .tar"
                )
            if (parts := split_name(name, last_dot)) and parts[0] != previous:
                yield (previous := parts[0]), offset


def read_sample(
    file: SeekableFile, url: str, runs: Any, last_dot: bool, limits: Limits
) -> dict[str, Any]:
    """Raises BadData unless the bytes are whole members of the key that the runs were made for."""
    sample: dict[str, Any] = {}
    for _, expected, start, stop in runs.tolist():
        if stop - start > limits.member_bytes + limits.sample_bytes:
            raise BadData(limits.refusal("sample_bytes", f"it has {stop - start:,} bytes"))
        tar = TarReader(io.BytesIO(file.read_range(start, stop) + _END_MARKER), limits, start)
        for name, offset, payload, problem in tar:
            if parts := split_name(name, last_dot):
                key, field = parts
                if key_hash(key) != expected:
                    raise BadData("the shard has changed since it was first looked up")
                if isinstance(problem, Link) and (path := local_path(url)):
                    found = Links(path, limits).follow(problem, offset)
                    payload, problem = (found, None) if isinstance(found, bytes) else (None, found)
                if problem or field in sample:
                    raise BadData(
                        f"the member {name!r} cannot be read: {problem or 'it comes twice'}"
                    )
                sample |= {"__key__": key, "__url__": url}
                sample[field] = tar.payload() if payload is None else payload
    if not sample:
        raise BadData("the shard has changed since it was first looked up")
    return sample
