"""Cancellation, and an iterator that runs ahead in a thread."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Cancelled(BaseException):
    """Unwinds a thread whose work is no longer wanted, past any `except Exception`."""


class CancelScope:
    """Work that is cancelled together. Whatever blocks registers a way to wake it."""

    def __init__(self) -> None:
        self._cancelled = threading.Event()
        self._callbacks: dict[object, Callable[[], object]] = {}
        self._lock = threading.RLock()

    def cancel(self) -> None:
        with self._lock:
            self._cancelled.set()
            callbacks, self._callbacks = self._callbacks, {}
        for callback in list(callbacks.values()):
            callback()

    def check(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled

    def sleep(self, seconds: float) -> None:
        self._cancelled.wait(seconds)
        self.check()

    def register(self, callback: Callable[[], object]) -> Callable[[], object]:
        """Calls `callback` on cancellation. Returns the function that withdraws it."""
        token = object()
        with self._lock:
            cancelled = self._cancelled.is_set()
            if not cancelled:
                self._callbacks[token] = callback
        if cancelled:
            callback()
        return lambda: self._callbacks.pop(token, None)

    @contextlib.contextmanager
    def waking(self, callback: Callable[[], object]) -> Iterator[None]:
        withdraw = self.register(callback)
        try:
            yield
        finally:
            withdraw()


class Background(Generic[T]):
    """Runs a generator in a thread, at most `capacity` values ahead of the reader."""

    def __init__(
        self,
        produce: Callable[[CancelScope], Generator[T, None, None]],
        capacity: int,
        parent: CancelScope,
        name: str,
        on_full: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        self._values: deque[T] = deque()
        self.capacity = capacity
        self._on_full = on_full
        self._changed = threading.Condition()
        self._ending: BaseException | None = None
        self._cancelled_at: float | None = None
        self._scope = CancelScope()
        self._scope.register(self._wake)
        self._withdraw = parent.register(self._scope.cancel)
        self._thread = threading.Thread(
            target=self._run, args=(produce,), name=f"streamshards-{name}", daemon=True
        )
        self._thread.start()

    def __iter__(self) -> "Background[T]":
        return self

    def __next__(self) -> T:
        return self.get(None)

    def get(self, timeout: float | None) -> T:
        """The next value, else the generator's error, StopIteration or TimeoutError."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._values or self._ending, timeout):
                raise TimeoutError(f"no data for {timeout:g} s")
            if not self._values:
                assert self._ending is not None
                raise self._ending
            self._changed.notify_all()
            return self._values.popleft()

    def close(self, patience: float = 2.0) -> None:
        """Stops the thread. One that is stuck in foreign code is left to end on its own."""
        self._withdraw()
        self._scope.cancel()
        if self._thread is not threading.current_thread():
            deadline = (self._cancelled_at or time.monotonic()) + patience
            self._thread.join(max(0.01, deadline - time.monotonic()))

    def _wake(self) -> None:
        with self._changed:
            self._cancelled_at = time.monotonic()
            self._ending = Cancelled()
            self._values.clear()
            self._changed.notify_all()

    def _run(self, produce: Callable[[CancelScope], Generator[T, None, None]]) -> None:
        ending: BaseException = StopIteration()
        try:
            with contextlib.closing(produce(self._scope)) as values:
                for value in values:
                    self._put(value)
                    del value
        except BaseException as error:
            ending = error
        with self._changed:
            self._ending = self._ending or ending
            self._changed.notify_all()

    def _put(self, value: T) -> None:
        with self._changed:
            self._scope.check()
            self._values.append(value)
            self._changed.notify_all()
            if len(self._values) >= self.capacity:
                start = time.perf_counter()
                self._changed.wait_for(lambda: len(self._values) < self.capacity)
                self._on_full(time.perf_counter() - start)
            self._scope.check()
