"""The output of a `pipe:` command, and standard input."""

import contextlib
import fcntl
import os
import select
import signal
import subprocess
import sys
from typing import IO

from ...core.concurrency import CancelScope
from ...core.errors import BadData, describe, local_fault
from ...core.masking import mask
from ..compression import is_compressed
from ..scratch import scratch_file
from ..text import refuse_lfs_pointer
from .connection import BLOCK, Connection, Head, Interrupted

_STDERR_TAIL = 500
_CANNOT_RUN = (126, 127)


def connect_pipe(url: str, offset: int, timeout: float, scope: CancelScope) -> Connection:
    # A file takes any amount of stderr without a second thread to drain it.
    with scratch_file(url) as stderr, _start(url, stderr) as process:
        assert process.stdout is not None

        def kill() -> None:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)

        try:
            with scope.waking(kill):
                with contextlib.suppress(AttributeError, OSError):
                    fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, BLOCK)
                yield from _read(process.stdout.fileno(), scope)
                code = process.wait()
        finally:
            kill()
        if code:
            stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - 16 * _STDERR_TAIL))
            # Masked before it is cut, so that no secret loses the words that mark it.
            tail = mask(stderr.read().decode(errors="replace"), url).strip()[-_STDERR_TAIL:]
            ending = f"exit code {code}" if code > 0 else f"signal {-code}"
            failure = BadData if code in _CANNOT_RUN else Interrupted
            raise failure(f"the command ended with {ending}" + (f": {tail}" if tail else ""))


def connect_tar_pipe(url: str, offset: int, timeout: float, scope: CancelScope) -> Connection:
    """Without --fail, curl prints a server's error page and succeeds. That is a failure too."""
    with contextlib.closing(connect_pipe(url, offset, timeout, scope)) as blocks:
        yield next(blocks)
        start = b""
        while len(start) < 512 and isinstance(block := next(blocks, None), bytes):
            start += block
        if b"\0" not in start[:512] and not is_compressed(start):
            refuse_lfs_pointer(start)
            printed = f"no tar: it begins {start[:100]!r}" if start else "nothing (0 bytes)"
            raise Interrupted(f"the command printed {printed}")
        yield start
        yield from blocks


def _start(url: str, stderr: IO[bytes]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            url.removeprefix("pipe:"),
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            start_new_session=True,
        )
    except OSError as error:
        raise local_fault(url, None, "read", f"cannot start a shell: {describe(error)}") from error


def connect_stdin(url: str, offset: int, timeout: float, scope: CancelScope) -> Connection:
    if sys.stdin.isatty():
        raise BadData("standard input is a terminal; pipe a tar into it")
    yield from _read(sys.stdin.fileno(), scope)


def _read(descriptor: int, scope: CancelScope) -> Connection:
    """Reads to the end. A second pipe wakes it, whoever else holds the first one open."""
    yield Head()
    reading, writing = os.pipe()
    with open(reading, "rb", 0), open(writing, "wb", 0) as alarm:

        def wake() -> None:
            with contextlib.suppress(ValueError, OSError):
                alarm.write(b"\0")

        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        poller.register(reading, select.POLLIN)
        with scope.waking(wake):
            while True:
                poller.poll()
                scope.check()
                if not (block := os.read(descriptor, BLOCK)):
                    return
                yield block
