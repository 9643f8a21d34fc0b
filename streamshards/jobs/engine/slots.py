"""Runs up to a number of calls at once."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable

_PATIENCE = 2.0


class Slots:
    """With one slot a call runs in the caller's thread, which has the model's device."""

    def __init__(self, count: int) -> None:
        self._count, self._unfinished = count, 0
        self._waiting: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: deque[threading.Thread] = deque()
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._closed = False

    def run(self, call: Callable[[], None]) -> None:
        """Returns once the call is queued. As many wait as run, so that no slot stands idle."""
        if self._count == 1:
            self._raise_any()
            return call()
        with self._changed:
            self._changed.wait_for(lambda: self._unfinished < 2 * self._count or self._error)
            self._raise_any()
            self._unfinished += 1
            needs_thread = len(self._threads) < min(self._count, self._unfinished)
        self._waiting.put(call)
        if needs_thread:
            # Daemons, so that a reply that never comes does not keep the process.
            thread = threading.Thread(target=self._work, name="streamshards-slot", daemon=True)
            thread.start()
            self._threads.append(thread)

    def wait(self, enough: Callable[[], object]) -> bool:
        """Until `enough()` holds, or no call is left. Tells whether any is."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished or self._error or enough())
            self._raise_any()
            return self._unfinished > 0

    def fail(self, error: BaseException) -> None:
        """No more calls start, and the caller gets the error."""
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def close(self) -> None:
        """Gives the running calls a moment to end, and drops those that wait."""
        self._closed = True
        for _ in self._threads:
            self._waiting.put(None)
        deadline = time.monotonic() + _PATIENCE
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _raise_any(self) -> None:
        if self._error:
            raise self._error

    def _work(self) -> None:
        while (call := self._waiting.get()) and not (self._closed or self._error):
            try:
                call()
            except BaseException as error:
                self.fail(error)
            del call
            with self._changed:
                self._unfinished -= 1
                self._changed.notify()
