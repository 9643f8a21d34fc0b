"""The output folder: one file a shard, and the job's records in a hidden folder."""

import contextlib
import dataclasses
import errno
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

from ...contracts.recipe import Recipe
from ...core.errors import BadData, ConfigError, StreamShardsError
from ...core.masking import printable
from ...io.output.locations import Location, StoreError, location_of
from ...sidecars.fingerprint import Fingerprint
from ...sidecars.names import RECORDS
from ...sidecars.record import ShardRecord
from .description import Description, stored_description
from .shard_files import ShardFiles, files_of, merged_files
from .shard_names import ShardNames
from .status import job_status

log = logging.getLogger("streamshards")
_REFUSED = "refused"
_OF_ONE_NAME = (errno.ENAMETOOLONG, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EILSEQ)
_SMALL_RECORDS = ("shards", "odd", "merged", "combined", "lists", "arrays", "ranks", "types")


class Folder:
    """`job` is the work that is in it, or is to be."""

    def __init__(self, path: Location, job: Description) -> None:
        self.path, self.job = path, job
        self.shard_names = ShardNames(path, job.layout)

    @classmethod
    def existing(cls, out: str | os.PathLike[str]) -> "Folder":
        if (job := stored_description(path := location_of(out))) is None:
            raise ConfigError(f"{path} is not the output folder of a job")
        return cls(path, job)

    def files(self, name: str) -> ShardFiles:
        return files_of(self.path, self.job.layout, name)

    def names(self) -> list[str]:
        return self.shard_names.all()

    def status(self, names: Iterable[str]) -> dict[str, Any]:
        return job_status(self.path, self.job, names)

    @contextlib.contextmanager
    def writing(self, one_shard: bool = False) -> Iterator[None]:
        """For `one_shard`, a fault that lies in its name is raised as BadData."""
        try:
            yield
        except OSError as error:
            if one_shard and error.errno in _OF_ONE_NAME:
                raise BadData(f"its output cannot be written: {error}") from error
            raise StreamShardsError(
                f"cannot write to {self.path}: {error.strerror}. Finished work is kept; mend that "
                "and run the same command again"
            ) from error

    def adopt(self, recipe: Recipe, overwrite: bool, anew: bool) -> None:
        """Goes on with the folder's work if it is this job's, and else needs `overwrite`.

        `anew` if all outputs are to be made again, so that nothing of their past need hold.
        """
        stored = stored_description(self.path)
        if stored is None or self._is_unused():
            return
        if stored.layout.kind != self.job.layout.kind:
            raise ConfigError(f"{self.path} holds the work of another kind of job; name another")
        if changes := self.job.changes_since(stored, recipe):
            if not overwrite:
                raise self._refusal(changes)
            return
        self.job = dataclasses.replace(self.job, digest=stored.digest)
        if anew:
            return
        for stage, carried in stored.closures.items():
            if self.job.closures.get(stage, carried) != carried:
                log.warning(
                    "%s carries other values than when %s was begun, and finished shards are not "
                    "made again for that. If they matter, name another folder, or for an export "
                    "pass --overwrite",
                    *(printable(stage), self.path),
                )
        is_whole = stored.pipeline is not None
        self.job = stored if is_whole else dataclasses.replace(self.job, is_older=True)

    def claim(self, overwrite: bool) -> None:
        """Records the job. Of two that start together, the second finds the first's."""
        records, content = self.path / RECORDS, self.job.to_bytes()
        records.create_with("job", content)
        stored = stored_description(self.path)
        if stored and stored.pipeline is None:
            with contextlib.suppress(OSError, StoreError):  # a finished folder may be read-only
                self._record_older_merged(stored)
                if self.job.is_older:
                    (records / "upgraded").write(content)
        if stored and stored.digest != self.job.digest and not (overwrite or self._is_unused()):
            raise self._refusal(self.job.changes_since(stored))
        is_another = not stored or stored.digest != self.job.digest
        if is_another or (overwrite and stored != self.job and not self.job.is_older):
            (records / "job").write(content)
        if (records / _REFUSED).is_file():
            (records / _REFUSED).remove()

    def check_claim(self) -> None:
        stored = stored_description(self.path)
        if stored and stored.digest != self.job.digest:
            raise StreamShardsError(f"another job took {self.path} over, with {stored.settings}")

    def note_refusal(self) -> None:
        """A job that was refused before it had made anything does not keep others out."""
        with contextlib.suppress(OSError, StreamShardsError):
            self.check_claim()
            if not self._has_work():
                (self.path / RECORDS / _REFUSED).write(b"")

    def remove_temporaries(self) -> None:
        """Those of records. A shard's own are removed by whoever holds its lock."""
        with contextlib.suppress(OSError):
            self.path.remove_temporaries([RECORDS])
            (self.path / RECORDS).remove_temporaries(["job", "upgraded", _REFUSED])
            for group in _SMALL_RECORDS:
                (self.path / RECORDS / group).remove_temporaries()

    def _record_older_merged(self, stored: Description) -> None:
        files = merged_files(self.path, stored.layout)
        if files.has_output and not files.has("done"):
            files.write_record(
                ShardRecord(stored.digest, "", 0, [], Fingerprint(), path=files.path)
            )

    def _refusal(self, changes: list[str]) -> ConfigError:
        return ConfigError(
            f"{self.path} holds work made with other settings ({printable('; '.join(changes))}). "
            "Name another folder, or pass --overwrite to make it again"
        )

    def _is_unused(self) -> bool:
        return (self.path / RECORDS / _REFUSED).is_file() and not self._has_work()

    def _has_work(self) -> bool:
        shards = self.path / RECORDS / "shards"
        return any((state := (shards / name).state()) and state.size for name in shards.below())
