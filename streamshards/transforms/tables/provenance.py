"""Holds the files that `join` reads against the records of the job that made them."""

import contextlib
import itertools
import logging

from ...core.errors import BadData
from ...core.limits import Limits
from ...core.masking import printable
from ...core.urls import local_path
from ...io.content_digests import digest
from ...io.output.locations import LocalLocation, Location, StoreError
from ...sidecars.names import DUPLICATES, RECORDS, record_path
from ...sidecars.record import ShardRecord

log = logging.getLogger("streamshards")
_READ_AHEAD, _READ_AHEAD_REMOTE = 1000, 8  # records; the rest are met with their shards


class Provenance:
    """Files with no record, which anyone may write, pass every check."""

    def __init__(self, folder: Location, limits: Limits) -> None:
        self._folder, self._limits = folder, limits
        self._settings: dict[str, str] = {}
        self._warned: set[str] = set()
        self._jobs: dict[Location, Location | None] = {}
        most = _READ_AHEAD if isinstance(folder, LocalLocation) else _READ_AHEAD_REMOTE
        records = folder / RECORDS / "shards"
        names = (name for name in records.below() if name.endswith(".done"))
        for name in itertools.islice(names, most):
            with contextlib.suppress(BadData):
                self._note_settings(ShardRecord.read(records / name))

    def mismatch(self, path: Location, url: str) -> str | None:
        """Why the file does not belong to this shard."""
        record, shard = self._record(path), local_path(url)
        self._note_settings(record)
        # Only the side files of dedup are made of another output.
        job = self._job_of(path.parent) if record and record.path else None
        if job and not (job / DUPLICATES).is_file():
            self.warn(
                f"dedup has not finished in {job}, so its files may be those of an earlier run"
            )
        if record and shard and record.fingerprint.contradicts(record.shard, shard, self._limits):
            return (
                f"{path} was made from {record.shard}, and this shard has other content. Caption "
                "it again, or to join it anyway copy the files without the job's records"
            )
        return None

    def check_bytes(self, path: Location, data: bytes) -> None:
        record = self._record(path)
        # With a `path`, the record's output is another file, of which this one was made.
        if record and not record.path and record.output not in (None, digest(data)):
            self.warn(f"{path} was changed after its job wrote it")

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s", printable(text))

    def _record(self, path: Location) -> ShardRecord | None:
        job = self._job_of(path.parent)
        if job is None:
            return None
        name = str(path).removeprefix(str(job)).lstrip("/").rpartition(".")[0]
        try:
            return ShardRecord.read(record_path(job, name, "done"))
        except BadData as error:
            self.warn(f"{error}, so {path} is joined unchecked")
            return None

    def _job_of(self, folder: Location) -> Location | None:
        """The folder that is joined may lie below the job's, or above several jobs' folders."""
        if folder not in self._jobs:
            try:
                if (folder / RECORDS).is_dir():
                    self._jobs[folder] = folder
                elif folder.parent != folder:
                    self._jobs[folder] = self._job_of(folder.parent)
            except StoreError:
                if len(str(folder)) >= len(str(self._folder)):
                    raise
                self._jobs[folder] = None  # a user may have rights to one prefix only
        return self._jobs.get(folder)

    def _note_settings(self, record: ShardRecord | None) -> None:
        if record and len(self._settings) < 2:
            self._settings.setdefault(record.settings, record.shard)
            if len(self._settings) == 2:
                self.warn(
                    f"{self._folder} holds captions of two models or settings, as for "
                    f"{' and '.join(self._settings.values())}. Caption all shards with "
                    "--overwrite to make them alike"
                )
