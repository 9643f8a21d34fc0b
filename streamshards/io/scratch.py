"""Temporary files, whose failures are never the data's fault."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import IO

from ..core.errors import describe, local_fault


@contextlib.contextmanager
def scratch_faults(url: str) -> Iterator[None]:
    """Goes around each use of a temporary file that serves the reading of `url`."""
    try:
        yield
    except OSError as error:
        folder = tempfile.tempdir or "any folder"
        reason = f"cannot use a temporary file in {folder} (see TMPDIR): {describe(error)}"
        raise local_fault(url, None, "read", reason) from error


def scratch_file(url: str) -> IO[bytes]:
    with scratch_faults(url):
        return tempfile.TemporaryFile()


def discard(file: IO[bytes]) -> None:
    """Closing writes what is buffered, which fails again on a full disk."""
    with contextlib.suppress(OSError):
        file.close()
