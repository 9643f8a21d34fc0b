"""Holds the files that `join` reads against the records of the job that made them."""

import contextlib
import itertools
import logging
from pathlib import Path

from ...core.errors import BadData
from ...core.limits import Limits
from ...core.masking import printable
from ...core.urls import local_path
from ...io.fingerprint import digest
from .shard_record import RECORDS, ShardRecord, record_path

log = logging.getLogger("streamshards")
_READ_AHEAD = 1000  # records; the rest are met with their shards


class Provenance:
    """Files with no record, which anyone may write, pass every check."""

    def __init__(self, folder: Path, limits: Limits) -> None:
        self._folder, self._limits = folder, limits
        self._settings: dict[str, str] = {}
        self._warned: set[str] = set()
        for path in itertools.islice((folder / RECORDS).rglob("*.done"), _READ_AHEAD):
            with contextlib.suppress(BadData):
                self._note_settings(ShardRecord.read(path))

    def mismatch(self, path: Path, url: str) -> str | None:
        """Why the file does not belong to this shard."""
        record, shard = self._record(path), local_path(url)
        self._note_settings(record)
        if record and shard and record.contradicts(shard, self._limits):
            return (
                f"{path} was made from {record.shard}, and this shard has other content. Caption "
                "it again, or to join it anyway copy the JSON files without the job's records"
            )
        return None

    def check_bytes(self, path: Path, data: bytes) -> None:
        record = self._record(path)
        if record and record.output not in (None, digest(data)):
            self.warn(f"{path} was changed after the caption job wrote it")

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s", printable(text))

    def _record(self, path: Path) -> ShardRecord | None:
        # The folder that is joined may lie below the job's, or above several jobs' folders.
        path = path.absolute()
        job = next((folder for folder in path.parents if (folder / RECORDS).is_dir()), None)
        if job is None:
            return None
        name = path.relative_to(job).as_posix().removesuffix(".json")
        try:
            return ShardRecord.read(record_path(job, name, "done"))
        except BadData as error:
            self.warn(f"{error}, so {path} is joined unchecked")
            return None

    def _note_settings(self, record: ShardRecord | None) -> None:
        if record and len(self._settings) < 2:
            self._settings.setdefault(record.settings, record.shard)
            if len(self._settings) == 2:
                self.warn(
                    f"{self._folder} holds captions of two models or settings, as for "
                    f"{' and '.join(self._settings.values())}. Caption all shards with "
                    "--overwrite to make them alike"
                )
