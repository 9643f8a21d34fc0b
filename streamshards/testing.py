"""Checks for your own sources, operators and models."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .adapters.packing_check import check_packing
from .api.loader import Loader
from .api.pipeline import Pipeline
from .contracts.recipe import Recipe
from .core.errors import BrokenPromiseError, ConfigError, FixedLayoutError, check_int
from .operators.bucket import BucketBatch
from .runtime.options import Options

__all__ = ["check_packing", "check_resume"]


class _Step(NamedTuple):
    """`samples` tells which samples it has, however they are grouped."""

    digests: dict[str, bytes]  # of each field
    samples: list[str]


class _Run(NamedTuple):
    """One rank's unbroken epoch. `states[n]` was saved after n steps."""

    steps: list[_Step]
    states: list[Any]


def check_resume(
    pipeline: Pipeline, *, world_sizes: Sequence[int] | None = None, **loader_arguments: Any
) -> None:
    """Stops one epoch at every step, and resumes it on each of some world sizes, in this process.

    The same world size must go on item for item. Another must deliver just the samples that are
    left, or refuse the state. It does not notice what an unbroken run loses too, as through a
    missing `flush`. Its time grows with the square of the steps, so give it little data.

    Args:
        pipeline: Such as one with your own source or operator.
        world_sizes: By default 1, 2 and 3, or with `lanes` those that divide them. For an elastic
            operator whose choice of what to drop depends on the order, pass a single one.
        **loader_arguments: Those of `pipeline.loader`.

    Raises:
        AssertionError: Names the first step that differs.

    Examples:
        >>> ss.testing.check_resume(ss.shards("data/").shuffle(4).batch(3))
    """
    lanes = loader_arguments.get("lanes")
    if world_sizes is None:
        world_sizes = (1, 2, 3) if lanes is None else _divisors(check_int("lanes", lanes))
    sizes = list(dict.fromkeys(check_int("a world size", size) for size in world_sizes))
    if not sizes or {"rank", "world_size", "group"} & loader_arguments.keys():
        raise ConfigError("check_resume plays all ranks itself: give it one or more world_sizes")
    arguments = {**loader_arguments, "even": "off", "checking": True}
    with _loaders(pipeline._recipe, sizes, arguments) as worlds:
        for loaders in worlds:
            for loader in loaders:
                _check_same_layout(loader)
        if lanes:
            for before, after in itertools.permutations(worlds, 2):
                _check_lanes(before, after)
            return
    with _loaders(_before_grouping(pipeline._recipe), sizes, arguments) as worlds:
        for before, after in itertools.permutations(worlds, 2):
            with contextlib.suppress(FixedLayoutError):
                _check_rescale(before, after)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _before_grouping(recipe: Recipe) -> Recipe:
    """Up to the last operator, else the batches: later items differ between world sizes."""
    stages = tuple(
        dataclasses.replace(stage, collate=list, pad=(), drop_last=False)
        if isinstance(stage, BucketBatch)
        else stage
        for stage in recipe.stages
    )
    ends = [number for number, stage in enumerate(stages, 1) if stage.regroups]
    unbatched = itertools.takewhile(lambda stage: not stage.makes_batches, stages)
    return Recipe(recipe.origin, stages[: ends[-1]] if ends else tuple(unbatched))


@contextlib.contextmanager
def _loaders(
    recipe: Recipe, sizes: list[int], arguments: dict[str, Any]
) -> Iterator[list[list[Loader]]]:
    with contextlib.ExitStack() as stack:
        yield [
            [
                stack.enter_context(Loader(recipe, Options(rank=n, world_size=size, **arguments)))
                for n in range(size)
            ]
            for size in sizes
        ]


def _unbroken(loader: Loader) -> _Run:
    with contextlib.suppress(TypeError):
        if loader._engine.node.length(loader._engine.contexts(0)[0]) == math.inf:
            raise ConfigError("check_resume needs an end: add take(), or pass epoch_samples=")
    loader.set_epoch(1)  # so that epoch 0 starts anew, whatever the loader has done
    loader.set_epoch(0)
    run = _Run([], [_saved(loader)])
    try:
        for value in loader:
            run.steps.append(_step(value))
            run.states.append(_saved(loader))
    except BrokenPromiseError as error:
        raise AssertionError(f"step {len(run.steps) + 1} of {_who(loader)}: {error}") from error
    return run


def _check_same_layout(loader: Loader) -> None:
    run = _unbroken(loader)
    for done, state in enumerate(run.states):
        how = f"{_who(loader)}, resumed after step {done}"
        _check_goes_on(loader, state, run.steps[done:], done, how)


def _check_lanes(before: list[Loader], after: list[Loader]) -> None:
    runs, others = ([_unbroken(loader) for loader in world] for world in (before, after))
    for done in range(max(len(run.states) for run in runs)):
        states = [run.states[min(done, len(run.steps))] for run in runs]
        given = {lane: steps for state in states for lane, steps in _lane_steps(state).items()}
        for loader, run in zip(after, others):
            how = f"{_who(loader)}, resumed after step {done} of world size {len(before)}"
            rest = [
                step
                for step, state, later in zip(run.steps, run.states, run.states[1:])
                for lane, steps in _lane_steps(later).items()
                if steps > max(given[lane], _lane_steps(state)[lane])
            ]
            _check_goes_on(loader, states, rest, len(run.steps) - len(rest), how)


def _lane_steps(state: Any) -> dict[int, int]:
    return {lane["rank"]: lane["steps"] for lane in state["lanes"]}


def _check_goes_on(loader: Loader, state: Any, rest: list[_Step], done: int, how: str) -> None:
    pairs = itertools.zip_longest(rest, _resumed(loader, state, done, how))
    for number, (expected, got) in enumerate(pairs, done + 1):
        if expected != got:
            raise AssertionError(f"step {number} differs on {how}: {_compared(expected, got)}")


def _check_rescale(before: list[Loader], after: list[Loader]) -> None:
    runs = [_unbroken(loader) for loader in before]
    cut, slack = before[0]._options.epoch_samples, 0
    if any(stage.holds_items for stage in Recipe(before[0]._recipe.origin).all_stages()):
        # Each rank's epoch ends with a whole batch of a part.
        largest = max((len(step.samples) for run in runs for step in run.steps), default=1)
        slack = (largest - 1) * max(len(before), len(after))
    for done in range(1, max(len(run.states) for run in runs)):
        how = f"world size {len(after)}, resumed after step {done} of world size {len(before)}"
        states = [run.states[min(done, len(run.steps))] for run in runs]
        expected = _samples_in(step for run in runs for step in run.steps[done:])
        got = _samples_in(step for each in after for step in _resumed(each, states, done, how))
        # Each rank has its own endless stream, so such an epoch has other samples but as many.
        if abs(got.total() - expected.total()) > slack if cut else got != expected:
            raise AssertionError(
                f"the rest of the epoch differs on {how}: it lacks {list(expected - got)[:8]}, "
                f"and has too many of {list(got - expected)[:8]}"
            )


def _resumed(loader: Loader, state: Any, done: int, how: str) -> Iterator[_Step]:
    loader.load_state_dict(state)
    try:
        for value in loader:
            done += 1
            yield _step(value)
    except Exception as error:
        raise AssertionError(f"step {done + 1} fails on {how}: {error!r}") from error


def _saved(loader: Loader) -> Any:
    return json.loads(json.dumps(loader.state_dict(), sort_keys=True))


def _who(loader: Loader) -> str:
    return f"rank {loader.rank} of {loader.world_size}"


def _compared(expected: _Step | None, got: _Step | None) -> str:
    if expected and got and expected.samples == got.samples:
        fields = sorted({name for name, _ in expected.digests.items() ^ got.digests.items()})
        return f"it has the same samples {got.samples[:8]}, but other content in {fields}"
    before, now = (step.samples[:8] if step else "nothing" for step in (expected, got))
    return f"the unbroken run gave {before}, and this one {now}"


def _samples_in(steps: Iterable[_Step]) -> Counter[str]:
    return Counter(sample for step in steps for sample in step.samples)


def _step(value: Any) -> _Step:
    fields = value.items() if isinstance(value, Mapping) else [("the item", value)]
    return _Step({str(name): _digest(each) for name, each in fields}, _names(value))


def _names(value: Any) -> list[str]:
    if isinstance(value, list):
        return [name for each in value for name in _names(each)]
    if not isinstance(value, Mapping) or "__key__" not in value:
        return [_digest(value).hex()[:8]]
    keys, urls = value["__key__"], value.get("__url__")
    if not isinstance(keys, list):
        keys, urls = [keys], [urls]
    return [f"{key} of {url}" for key, url in zip(keys, urls or itertools.repeat(None))]


def _digest(value: Any) -> bytes:
    """Equal for equal content. A pickle alone differs with the sharing of objects."""
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
        value = str(value.dtype), tuple(value.shape), flat.numpy().tobytes()
    elif isinstance(value, np.ndarray):
        value = (
            str(value.dtype),
            value.tolist() if value.dtype.hasobject else (value.shape, value.tobytes()),
        )
    if hasattr(value, "items"):
        data = b"".join(sorted(map(_digest, value.items())))
    elif isinstance(value, set | frozenset):
        data = b"".join(sorted(map(_digest, value)))
    elif isinstance(value, list | tuple):
        data = b"".join(map(_digest, value))
    elif dataclasses.is_dataclass(value):
        data = b"".join(_digest(getattr(value, each.name)) for each in dataclasses.fields(value))
    else:
        data = pickle.dumps(value)
    return hashlib.sha256(type(value).__name__.encode() + data).digest()
