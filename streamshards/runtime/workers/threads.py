"""The pool of threads, and how many there should be."""

import contextlib
import functools
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import threadpoolctl
import torch

from ...core.concurrency import CancelScope
from ...distributed.ranks import local_world_size

_PATIENCE = 2.0
_NICENESS = 5
_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def share_of_cores(world_size: int) -> int:
    """This rank's part of the cores that the ranks of this machine have between them."""
    own = shared = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        own = shared = len(os.sched_getaffinity(0))
        with contextlib.suppress(OSError):
            # A launcher that binds each rank to some cores has them all itself.
            shared = max(own, len(os.sched_getaffinity(os.getppid())))
    with contextlib.suppress(OSError, ValueError):
        quota, period = _QUOTA.read_text().split()
        shared = min(shared, math.ceil(int(quota) / int(period)))
    return max(1, min(own, shared // local_world_size(world_size)))


@functools.cache
def _openmp() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="openmp")


def keep_torch_to_this_thread() -> None:
    # torch.set_num_threads would reach later threads too. torch sets up a thread's OpenMP on
    # first use, so that must come before the limit.
    torch.get_num_threads()
    _openmp().limit(limits=1)


class PoolTask:
    def __init__(self, work: Callable[[], Any], scope: CancelScope) -> None:
        self._work, self._scope = work, scope
        self._done = threading.Event()
        self._result: Any = None
        self._error: BaseException | None = None

    def run(self) -> None:
        try:
            self._scope.check()
            self._result = self._work()
        except BaseException as error:
            self._error = error
        self._done.set()

    def result(self, scope: CancelScope) -> Any:
        if not self._done.is_set():
            with scope.waking(self._done.set):
                self._done.wait()
        scope.check()
        if self._error:
            raise self._error
        return self._result


class ThreadPool:
    """Has threads only while someone holds it, so an idle loader has none."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = 0
        self._lock = threading.Lock()
        self._tasks: queue.SimpleQueue[PoolTask | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    @contextlib.contextmanager
    def held(self) -> Iterator[Callable[[PoolTask], None]]:
        with self._lock:
            if not self._holders:
                self._tasks = queue.SimpleQueue()
                self._threads = [
                    threading.Thread(
                        target=_work, args=(self._tasks,), name="streamshards-worker", daemon=True
                    )
                    for _ in range(self.size)
                ]
                for thread in self._threads:
                    thread.start()
            self._holders += 1
        try:
            yield self._tasks.put
        finally:
            with self._lock:
                self._holders -= 1
                ending = [] if self._holders else self._threads
                for _ in ending:
                    self._tasks.put(None)
            deadline = time.monotonic() + _PATIENCE
            for thread in ending:
                if thread is not threading.current_thread():
                    thread.join(max(0.0, deadline - time.monotonic()))


def _work(tasks: queue.SimpleQueue[PoolTask | None]) -> None:
    keep_torch_to_this_thread()
    if sys.platform == "linux":  # elsewhere it would hold for the whole process
        os.nice(_NICENESS)  # so that the training loop keeps its core
    while task := tasks.get():
        task.run()
        del task
