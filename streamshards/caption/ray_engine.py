"""Runs the job on Ray: each actor loads the model once, and takes shards as it comes free."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

from ..errors import StreamShardsError, import_extra
from .folder import Task
from .worker import Outcome, Worker

_DEATHS_A_SHARD = 3


class _Actor:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._loaded = worker, False

    def load(self) -> None:
        """Not in the constructor, where an error would look like a death."""
        if not self._loaded:
            self._worker.load()
            self._loaded = True

    def caption(self, task: Task) -> Outcome:
        self.load()
        (outcome,) = self._worker.run([task])
        return outcome


class RayEngine:
    """Uses the cluster that `ray.init()` finds, and starts one on this machine if there is none."""

    def __init__(self, worker: Worker, actors: int | None, use_gpus: bool) -> None:
        self._ray = import_extra("ray", "ray")
        self._worker, self._wanted, self._use_gpus = worker, actors, use_gpus
        self._actors: list[Any] = []
        self._started_ray = False

    def load(self, most: int) -> None:
        ray = self._ray
        if not ray.is_initialized():
            ray.init(include_dashboard=False)
            self._started_ray = True
        gpus = int(ray.cluster_resources().get("GPU", 0)) if self._use_gpus else 0
        count = min(self._wanted or gpus or 1, most)
        cores = 1 if gpus else max(1, int(ray.cluster_resources().get("CPU", 1)) // count)
        largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
        actor = ray.remote(_Actor).options(
            num_cpus=min(cores, int(largest)),
            num_gpus=1 if gpus else 0,
            max_restarts=-1,
            max_task_retries=_DEATHS_A_SHARD,
        )
        shared = ray.put(self._worker)
        self._actors = [actor.remote(shared) for _ in range(count)]
        self._loading = {actor.load.remote(): actor for actor in self._actors}
        (first,), _ = ray.wait(list(self._loading))
        with self._own_errors():
            ray.get(first)

    def run(self, tasks: list[Task]) -> Generator[Outcome, None, None]:
        ray, waiting = self._ray, tasks[::-1]
        # An actor gets a shard only once it is up, so one that is never scheduled holds none.
        running: dict[Any, tuple[Any, Task | None]] = {
            call: (actor, None) for call, actor in self._loading.items()
        }
        while waiting or any(task for _, task in running.values()):
            (call,), _ = ray.wait(list(running))
            actor, task = running.pop(call)
            try:
                with self._own_errors():
                    outcome = ray.get(call)
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError):
                if task is None:
                    raise StreamShardsError("an actor dies each time it loads the model") from None
                outcome = Outcome(task, failure=f"{_DEATHS_A_SHARD + 1} actors died on it")
                with self._worker.folder.writing():
                    self._worker.folder.fail(task, str(outcome.failure))
            if waiting:
                following = waiting.pop()
                running[actor.caption.remote(following)] = actor, following
            if task:
                yield outcome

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
