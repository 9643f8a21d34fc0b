"""The writing of one output."""

import contextlib
import dataclasses
import hashlib
import io
from collections.abc import Callable
from typing import Any

from ...core.concurrency import Cancelled
from ...sidecars.record import ShardRecord
from .folder import Folder
from .shard_files import ShardFiles


class OutputFile(io.RawIOBase):
    """A file that appears whole, just after its record, or not at all."""

    def __init__(self, folder: Folder, files: ShardFiles, before: Callable[[], None]) -> None:
        self._folder, self._files, self._before = folder, files, before
        self._writing = files.output.writer()
        self._file: Any = None
        self._digest, self._size = hashlib.sha256(), 0

    @property
    def is_begun(self) -> bool:
        return self._file is not None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        with self._folder.writing(one_shard=True):
            if self._file is None:
                self._before()
                self._file = self._writing.__enter__()
            self._size += (count := int(self._file.write(data)))
        self._digest.update(data)
        return count

    def publish(self, record: ShardRecord) -> None:
        self.write(b"")
        files, format = self._files, self._files.path.rpartition(".")[2]
        record = dataclasses.replace(
            record,
            output=self._digest.hexdigest()[:16],
            format=None if format == "json" else format,
            path=None if files.path == f"{files.name}.{format}" else files.path,
        )
        self._folder.check_claim()
        with self._folder.writing(one_shard=True):
            files.write_record(record)
            self.commit()
            if stamp := files.stamp(record):
                files.write_record(dataclasses.replace(record, stamp=stamp))

    def commit(self) -> None:
        """With no record."""
        self.write(b"")
        self._file = None
        with self._folder.writing(one_shard=True):
            self._writing.__exit__(None, None, None)

    def discard(self) -> None:
        if self._file is not None:
            self._file = None
            with contextlib.suppress(OSError):  # closing writes once more to a full disk
                self._writing.__exit__(Cancelled, Cancelled(), None)
