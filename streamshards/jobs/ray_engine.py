"""Runs the job on Ray: each actor loads the model once, and takes shards as it comes free."""

import contextlib
import functools
from collections import Counter
from collections.abc import Container, Generator, Iterator
from typing import Any

from ..core.errors import StreamShardsError, import_extra
from .shard_work import Outcome
from .task import Task
from .worker import Worker

_MOST_DEATHS = 4  # on one shard, or for each actor in a row while loading


class _Actor:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def load(self, number: int) -> None:
        """Not in the constructor, where an error would look like a death."""
        self._worker.activity.actor = number
        self._worker.load()

    def run(self, task: Task, update: bool) -> Outcome:
        (outcome,) = self._worker.run([task], {task} if update else ())
        return outcome


class RayEngine:
    """Uses the cluster that `ray.init()` finds, and starts one on this machine if there is none."""

    def __init__(self, worker: Worker, actors: int | None, use_gpus: bool) -> None:
        self._ray = import_extra("ray", "ray")
        self._worker, self._wanted, self._use_gpus = worker, actors, use_gpus
        self._actors: list[Any] = []
        self._idle: list[Any] = []
        self._calls: dict[Any, tuple[Any, Task | None]] = {}
        self._failed_loads = 0
        self._started_ray = False

    def load(self, most: int) -> None:
        ray = self._ray
        if not ray.is_initialized():
            ray.init(include_dashboard=False)
            self._started_ray = True
        gpus = int(ray.cluster_resources().get("GPU", 0)) if self._use_gpus else 0
        count = self._count = min(self._wanted or gpus or 1, most)
        cores = 1 if gpus else max(1, int(ray.cluster_resources().get("CPU", 1)) // count)
        largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
        # Ray's own retries stay off: one death can use them all up while the actor restarts.
        kind = ray.remote(_Actor).options(num_cpus=min(cores, int(largest)), num_gpus=int(gpus > 0))
        self._new_actor = functools.partial(kind.remote, ray.put(self._worker))
        for _ in range(count):
            self._start_actor()
        while not self._idle:
            self._collect()

    def run(self, tasks: list[Task], updates: Container[Task]) -> Generator[Outcome, None, None]:
        waiting, left = tasks[::-1], len(tasks)
        deaths: Counter[str] = Counter()
        while left:
            # An actor gets a shard only once it is up, so one that is never scheduled holds none.
            while waiting and self._idle:
                actor, following = self._idle.pop(), waiting.pop()
                self._calls[actor.run.remote(following, following in updates)] = actor, following
            task, outcome = self._collect()
            if task and not outcome:
                deaths[task.url] += 1
                if deaths[task.url] < _MOST_DEATHS:
                    waiting.append(task)
                    continue
                outcome = Outcome(task, failure=f"{_MOST_DEATHS} actors died on it")
                with self._worker.folder.writing():
                    self._worker.folder.files(task.name).fail(task, str(outcome.failure))
            if outcome:
                left -= 1
                yield outcome

    def _start_actor(self) -> None:
        actor = self._new_actor()
        self._actors.append(actor)
        self._calls[actor.load.remote(len(self._actors))] = actor, None

    def _collect(self) -> tuple[Task | None, Outcome | None]:
        """The task of the next call to end, and its outcome unless the actor died."""
        ray = self._ray
        (call,), _ = ray.wait(list(self._calls))
        actor, task = self._calls.pop(call)
        try:
            with self._own_errors():
                outcome = ray.get(call)
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError):
            self._failed_loads += task is None
            if self._failed_loads >= _MOST_DEATHS * self._count:
                raise StreamShardsError("an actor dies each time it loads the model") from None
            ray.kill(actor)  # it may only be out of reach, and must not go on writing
            self._start_actor()
            return task, None
        self._failed_loads = 0
        self._idle.append(actor)
        return task, outcome

    def close(self) -> None:
        for actor in self._actors:
            self._ray.kill(actor)
        if self._started_ray:
            self._ray.shutdown()

    @contextlib.contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, StreamShardsError):
                raise error.cause from None
            raise
