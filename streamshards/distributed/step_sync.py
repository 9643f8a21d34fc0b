"""Lets ranks take the same number of steps, through the process group's store alone.

A rank raises a shared counter to each step that it has data for. One that has run out pads while
the counter is ahead of it, and stops once all have run out. No collective is involved.
"""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from ..core.errors import ConfigError, StreamShardsError
from ..core.seeds import stable_hash

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1
_FAREWELL_SECONDS = 5.0
_ATTEMPT, _STEPS_IN_DOUBT = "streamshards/attempt", 4
_THIS_PROCESS = uuid.uuid4().hex


class StepSync:
    """One pass of one loader. `split` must be the same on all ranks for theirs to fit together."""

    def __init__(self, store: Any, members: list[int], me: int, loader: str, split: str) -> None:
        self._store, self._members, self._me = store, members, me
        self._furthest = 0
        self._ended = self._all_ended = False
        self._loader, self._split = loader, split
        with _reaching_store():
            self._join(_join_attempt(store, me))

    def _join(self, attempt: int) -> None:
        store, split, self._attempt = self._store, self._split, attempt
        name = f"streamshards/{stable_hash(attempt, self._loader, *self._members):x}"
        self._prefix = f"{name}/{store.add(f'{name}/passes/{self._me}', 1)}"
        self._furthest, self._ended = 0, False
        first = store.compare_set(f"{self._prefix}/split", "", split).decode()
        if first != split:
            self.end()
            raise ConfigError(
                "the ranks would repeat and lose samples, since they differ in seed, epoch or "
                f"data: this one has {split}, another {first}"
            )

    @classmethod
    def of_group(cls, group: Any, loader: str, split: str) -> "StepSync":
        members = dist.get_process_group_ranks(group)
        return cls(default_store(), members, dist.get_rank(), loader, split)

    def has_data_for(self, step: int) -> None:
        """Steps count from 1, one by one, so the counter stands at `step - 1` or beyond."""
        if step <= _STEPS_IN_DOUBT:
            self._follow_restart(step - 1)
        if step > self._furthest:
            with _reaching_store():
                before = str(step - 1) if step > 1 else ""
                self._furthest = int(
                    self._store.compare_set(f"{self._prefix}/step", before, str(step))
                )

    def _follow_restart(self, steps: int) -> None:
        """A rank that had not joined the last attempt learns from the others that it is over."""
        with _reaching_store():
            if self._store.add(_ATTEMPT, 0) != self._attempt:
                self._join(_join_attempt(self._store, self._me))
                for step in range(1, steps + 1):
                    self.has_data_for(step)

    def anyone_has_data_for(self, step: int) -> bool:
        timeout = self._store.timeout.total_seconds()
        deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE
        self.end()
        with _reaching_store():
            while step > self._furthest and not self._all_ended:
                self._follow_restart(step - 1)
                self.end()
                # In this order: the counter is final only if all had ended before it was read.
                self._all_ended = self._count("ended") >= len(self._members)
                key = f"{self._prefix}/step"
                self._furthest = int(self._store.get(key)) if self._store.check([key]) else 0
                if self._all_ended:
                    self._store.add(f"{self._prefix}/left", 1)
                elif step > self._furthest:
                    if time.monotonic() > deadline:
                        raise self._timed_out(step, timeout)
                    time.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
        return step <= self._furthest

    def end(self) -> None:
        if not self._ended:
            self._ended = True
            with contextlib.suppress(RuntimeError):  # if the store is gone, nobody is waiting
                self._store.set(f"{self._prefix}/ended/{self._me}", "1")
                self._store.add(f"{self._prefix}/ended", 1)

    def leave(self) -> None:
        """Ends the pass, at its end or early."""
        self.end()
        if not self._all_ended:
            self._all_ended = True
            with contextlib.suppress(RuntimeError):
                self._store.add(f"{self._prefix}/left", 1)
        elif self._me == 0:
            self._linger()

    def _linger(self) -> None:
        """Rank 0 may host the store, which the others must read once more."""
        deadline = time.monotonic() + _FAREWELL_SECONDS
        with contextlib.suppress(RuntimeError):
            while self._count("left") < len(self._members) and time.monotonic() < deadline:
                time.sleep(0.005)

    def _count(self, name: str) -> int:
        return int(self._store.add(f"{self._prefix}/{name}", 0))

    def _timed_out(self, step: int, timeout: float) -> StreamShardsError:
        absent = [
            rank
            for rank in self._members
            if not self._store.check([f"{self._prefix}/ended/{rank}"])
        ]
        return StreamShardsError(
            f"rank {self._me} ran out of data and waited {timeout:g} s (the process group's "
            f"time-out), but ranks {absent[:32]} neither reached step {step} nor ended. Every rank "
            'of the group must run the same passes; for a loader of one rank pass even="off"'
        )


def default_store() -> Any:
    """The default group's store, whose time-out users set, and which every rank can reach."""
    # torch 2.6 has no public way to it.
    return getattr(dist.group.WORLD, "get_group_store", dist.distributed_c10d._get_default_store)()


def _join_attempt(store: Any, me: int) -> int:
    """Numbers torchrun's attempts, which share one store. Its own count differs between nodes.

    A rank that finds its place in the current attempt taken by an earlier process starts the next.
    """
    process = f"{_THIS_PROCESS}-{os.getpid()}"
    while True:
        attempt = int(store.add(_ATTEMPT, 0))
        if store.compare_set(f"{_ATTEMPT}/{attempt}/{me}", "", process).decode() == process:
            return attempt
        store.compare_set(_ATTEMPT, str(attempt), str(attempt + 1))


@contextlib.contextmanager
def _reaching_store() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise StreamShardsError(
            f"the process group's store cannot be reached, so its host has ended: {error}"
        ) from error
