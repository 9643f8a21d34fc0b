"""How a job reads its shards, and what it notes of each to know it again."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from ...api.loader import Loader
from ...api.pipeline import Pipeline
from ...api.starters import ShardUrl, shards
from ...core.errors import check_names
from ...core.limits import DEFAULT_LIMITS, Limits
from ...io.fingerprint import END_BYTES, START_BYTES, digest, file_stamp, remote_version, tar_digest
from ...io.opening import Transport
from .task import Task

Sample = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class JobInput:
    """`options` are those of `ss.shards`."""

    options: dict[str, Any]

    @property
    def limits(self) -> Limits:
        limits: Limits = self.options.get("limits", DEFAULT_LIMITS)
        return limits

    def settings(self) -> dict[str, Any]:
        """Those that decide which samples a shard gives, where they are not the default."""
        require = {
            ";".join(sorted({field.lstrip(".") for field in choices.lower().split(";")}))
            for choices in check_names("require", self.options.get("require") or ())
        }
        settings = {
            name: value
            for name, value in dataclasses.asdict(self.limits).items()
            if value != getattr(DEFAULT_LIMITS, name) and name not in ("shards", "waiting_bytes")
        }
        return settings | ({"require": sorted(require)} if require else {})

    def pipeline(self, tasks: list[Task], choose: Callable[[Sample], Sample | None]) -> Pipeline:
        return (
            shards([ShardUrl(task.url) for task in tasks], **self.options)
            .map(choose)
            .decode_image(transform=lambda image: image)
            .alt_text(missing="empty")
        )

    def version(self, task: Task) -> str | None:
        """Stays the same while the shard does. A small file needs none: it is read again."""
        if task.file:
            stamp = file_stamp(task.file)
            return stamp.text if stamp and stamp.size > 2 * END_BYTES else None
        if self.options.get("cache_dir") is not None:  # the server cannot speak for a cached copy
            return None
        return remote_version(task.url, self.options.get("timeout", Transport.timeout))

    def fingerprint(self, task: Task) -> dict[str, Any]:
        """Fields of the shard's record. It reads a file to its end."""
        found = {"version": self.version(task), "source": task.source()}
        if path := task.file:
            found["start"] = tar_digest(path, self.limits, START_BYTES)
            found["whole"] = tar_digest(path, self.limits)
        return found

    def read_again(self, task: Task) -> str | None:
        """The digest of the shard's samples, or None if it is broken."""
        digests: dict[str, str] = {}

        def note(sample: Sample) -> None:
            digests[sample["__key__"]] = sample_digest(sample)

        with skipping_loader(self.pipeline([task], note), workers=0) as loader:
            for shard, samples in loader.by_shard():
                list(samples)
                if shard.complete:
                    return samples_digest(digests)
        return None


def skipping_loader(pipeline: Pipeline, workers: int) -> Loader:
    return pipeline.loader(
        workers=workers, prefetch=1, rank=0, world_size=1, on_error="skip-shards", max_skipped=1
    )


def sample_digest(sample: Sample) -> str:
    total = hashlib.sha256()
    for field, data in sorted(sample.items()):
        if isinstance(data, bytes):
            total.update(ascii((field, len(data))).encode())
            total.update(data)
    return total.hexdigest()[:16]


def samples_digest(digests: Mapping[str, str]) -> str:
    return digest(ascii(sorted(digests.items())).encode())
