"""Runs the job on Ray: each actor loads the model once, and takes shards as it comes free."""

import contextlib
import functools
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from ...core.errors import StreamShardsError, import_extra
from ...sources.job_shards import JobShard
from ..folder.progress import Heartbeat, Throughput
from .sinks import Outcome, Plan
from .worker import Work

_MOST_DEATHS = 4  # on one shard, or for each actor in a row while loading


class _Actor:
    def __init__(self, copies: tuple[Plan, Heartbeat, Work]) -> None:
        self._plan, self._heartbeat, self._work = copies

    def load(self, number: int) -> None:
        """Not in the constructor, where an error would look like a death."""
        self._heartbeat.actor = number
        self._plan.sink.function.load()

    def run(self, shard: JobShard, update: bool) -> tuple[Outcome, int, float]:
        """With the samples that it took, and the time that it waited for them."""
        throughput = self._heartbeat.throughput
        samples, waited = throughput.samples, throughput.waited
        (outcome,) = self._work(self._plan, self._heartbeat, {shard: update})
        return outcome, throughput.samples - samples, throughput.waited - waited


class RayEngine:
    """Uses the cluster that `ray.init()` finds, and starts one on this machine if there is none."""

    def __init__(self, plan: Plan, heartbeat: Heartbeat, work: Work) -> None:
        self._ray = import_extra("ray", "ray")
        self._plan, self._copies = plan, (plan, heartbeat, work)
        self._actors: list[Any] = []
        self._idle: list[Any] = []
        self._calls: dict[Any, tuple[Any, JobShard | None]] = {}
        self._failed_loads = 0

    def load(self, most: int, at_the_end: contextlib.ExitStack) -> None:
        """A cluster that it starts serves the job's later phases too."""
        ray = self._ray
        if not ray.is_initialized():
            ray.init(include_dashboard=False)
            at_the_end.callback(ray.shutdown)
        gpus = (
            int(ray.cluster_resources().get("GPU", 0)) if self._plan.sink.function.uses_gpu else 0
        )
        count = self._count = min(self._plan.options.actors or gpus or 1, most)
        cores = 1 if gpus else max(1, int(ray.cluster_resources().get("CPU", 1)) // count)
        largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
        # Ray's own retries stay off: one death can use them all up while the actor restarts.
        kind = ray.remote(_Actor).options(num_cpus=min(cores, int(largest)), num_gpus=int(gpus > 0))
        self._new_actor = functools.partial(kind.remote, ray.put(self._copies))
        for _ in range(count):
            self._start_actor()
        while not self._idle:
            self._collect()

    def run(
        self, to_do: Mapping[JobShard, bool], throughput: Throughput
    ) -> Generator[Outcome, None, None]:
        """As its `Work` would in this process."""
        waiting, left, folder = list(reversed(list(to_do))), len(to_do), self._plan.folder
        deaths: Counter[JobShard] = Counter()
        while left:
            # An actor gets a shard only once it is up, so one that is never scheduled holds none.
            while waiting and self._idle:
                actor, following = self._idle.pop(), waiting.pop()
                self._calls[actor.run.remote(following, to_do[following])] = actor, following
            shard, result = self._collect()
            if shard and not result:
                deaths[shard] += 1
                if deaths[shard] < _MOST_DEATHS:
                    waiting.append(shard)
                    continue
                result = Outcome(shard, failure=(why := f"{_MOST_DEATHS} actors died on it")), 0, 0
                with folder.writing():
                    folder.files(shard.name).fail(shard, why)
            if result:
                left, (outcome, samples, waited) = left - 1, result
                throughput.waited += waited
                throughput.on_shard(samples, 0)
                yield outcome

    def _start_actor(self) -> None:
        actor = self._new_actor()
        self._actors.append(actor)
        self._calls[actor.load.remote(len(self._actors))] = actor, None

    def _collect(self) -> tuple[JobShard | None, Any]:
        """The shard of the next call to end, and its result unless the actor died."""
        ray = self._ray
        (call,), _ = ray.wait(list(self._calls))
        actor, shard = self._calls.pop(call)
        try:
            with self._own_errors():
                result = ray.get(call)
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError):
            self._failed_loads += shard is None
            if self._failed_loads >= _MOST_DEATHS * self._count:
                raise StreamShardsError("an actor dies each time it loads the model") from None
            ray.kill(actor)  # it may only be out of reach, and must not go on writing
            self._start_actor()
            return shard, None
        self._failed_loads = 0
        self._idle.append(actor)
        return shard, result

    def close(self) -> None:
        for actor in self._actors:
            self._ray.kill(actor)

    @contextlib.contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, StreamShardsError):
                raise error.cause from None
            raise
