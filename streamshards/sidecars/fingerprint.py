"""What is noted of a shard to know it again, and the comparison with the shard as it is now."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from ..core.limits import Limits
from ..core.url_identity import url_identity
from ..io.content_digests import digest, ends_digest, file_stamp, tar_digests
from ..sources.job_shards import JobShard
from ..sources.parts.seeking import Entry


class ShardReader(Protocol):
    limits: Limits

    def version(self, shard: JobShard) -> str | None: ...

    def read_again(self, shard: JobShard) -> str | None:
        """The digest of its samples, or None if it is broken."""


class Comparison(NamedTuple):
    """`renewed` has what was learnt, and spares the next comparison its reading."""

    result: Literal["same", "differs", "unknown"]
    renewed: "Fingerprint | None" = None


@dataclass(frozen=True)
class Fingerprint:
    source: str | None = None  # see `source_digest`
    reading: dict[str, Any] | None = None  # the settings that decide which samples there are
    start: str | None = None  # digests of a file's tar
    whole: str | None = None
    samples: str | None = None  # a digest of the samples of anything else
    version: str | None = None  # a file's stamp, or what a server or a source stated
    joined: str | None = None  # a digest of the files that the job's pipeline joined
    digests: dict[str, str] | None = None  # of each sample, where the input may grow

    def of(self, shard: JobShard, reader: ShardReader) -> "Fingerprint":
        """With all that can be known before the samples are. It reads a file to its end."""
        found = dataclasses.replace(
            self, source=source_digest(shard), version=reader.version(shard)
        )
        if (path := shard.file) is None:
            return found
        start, whole = tar_digests(path, reader.limits, to_the_end=True)
        return dataclasses.replace(found, start=start, whole=whole)

    def compare(
        self, made_from: str, shard: JobShard, reader: ShardReader, thorough: bool
    ) -> Comparison:
        """Only if `thorough` is a shard that states no version read again."""
        is_url = shard.is_tar and not shard.reads_once and not shard.file
        if is_url and source_digest(shard) != self.source:
            return Comparison("differs")
        version = None if shard.reads_once else reader.version(shard)
        if version is not None and version == self.version:
            return Comparison("same")
        if shard.file and self.whole:
            is_same = not self.contradicts(made_from, shard.file, reader.limits, to_the_end=True)
        elif shard.file or shard.reads_once:  # a file that was a stream when it was read, too
            is_same = self.samples is not None and reader.read_again(shard) == self.samples
            version = None
        elif (version or thorough) and (samples := reader.read_again(shard)):
            is_same = samples == self.samples
        else:
            return Comparison("unknown")
        renewed = dataclasses.replace(self, version=version) if version else None
        return Comparison("same", renewed) if is_same else Comparison("differs")

    def contradicts(
        self, made_from: str, path: str, limits: Limits, to_the_end: bool = False
    ) -> bool:
        """Whether that file is surely another shard, by its size, its ends and its start.

        `to_the_end` also finds a change in the middle of a large shard, by reading all of it.
        """
        if not self.start and not os.path.isabs(made_from):
            return False
        stamp = file_stamp(path)
        if not stamp or stamp.text == self.version or not self.source:
            return False
        if (ends := ends_digest(path)) is None:
            return False
        if ends != self.source and path.endswith(".tar") and made_from.endswith(".tar"):
            return True
        known = self.whole if to_the_end else self.start
        return bool(known) and tar_digests(path, limits, to_the_end)[to_the_end] not in (
            None,
            known,
        )


def source_digest(shard: JobShard) -> str | None:
    """A quick one: of a file's ends, so that it may move, of a stream's URL, or of a name."""
    if shard.path is not None:
        return ends_digest(shard.path)
    return digest(os.fsencode(url_identity(shard.url) if shard.is_tar else shard.name))


def sample_digest(entry: Entry) -> str:
    total = hashlib.sha256()
    for field, data in sorted((entry.sample or {}).items(), key=lambda pair: str(pair[0])):
        if field not in ("__key__", "__url__", *entry.of_url):
            for part in _bytes_in(data):
                total.update(ascii((field, len(part))).encode())
                total.update(part)
    return total.hexdigest()[:16]


def samples_digest(digests: Mapping[str, str]) -> str:
    return digest(ascii(sorted(digests.items())).encode())


def _bytes_in(value: Any) -> list[bytes]:
    """An object whose text may differ from run to run counts for nothing."""
    if isinstance(value, bytes):
        return [value]
    if isinstance(value, Mapping):
        return _bytes_in(list(value.items()))
    if isinstance(value, list | tuple):
        return [part for inner in value for part in _bytes_in(inner)]
    if hasattr(value, "tobytes"):
        return [value.tobytes()]
    return [ascii(value).encode()] if isinstance(value, str | int | float) else []
