"""Lets a user's function draw from torch's global generator in threads, and still replay.

While the function runs, a torch function mode gives each draw the sample's own generator. That is
seeded as the global one is with `workers=0`, so the draws are the same. Modes and profile hooks
belong to a thread, so the training loop is neither disturbed nor mistaken for the function.
"""

import contextlib
import dis
import functools
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

# A profile hook slows Python down, so it sees a stage's first calls, and a few of the later ones.
_FIRST_WATCHED, _THEN_ONE_IN, _AT_LAST_ONE_IN = 16, 64, 256
_PYTHON, _NUMPY = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
_PLAIN = frozenset((int, float, tuple))
_METHOD = type(np.random.rand)
_TORCH_STATE = (torch.get_rng_state, torch.set_rng_state, torch.manual_seed, torch.random.fork_rng)
# Functions that use the global generator as it is take turns, so that none spoils another's pair.
_turn = threading.RLock()
# By id, since a code object is slow to hash. Each is kept, so that no other takes its id.
_owners: dict[int, tuple[CodeType, set[Any]]] = {}


class StageDraws:
    """Runs the calls of one stage, in any number of threads."""

    def __init__(self, stage: str) -> None:
        self._stage, self._calls, self._watched_until = stage, 0, _FIRST_WATCHED
        self._has_drawn = self._has_warned = False
        self._why_not: str | None = None
        self.sets_the_state = False

    def call(self, seed: Callable[[], int] | None, function: Callable[..., Any], *args: Any) -> Any:
        """Without a `seed`, draws cannot replay."""
        with Calls(self) as calls:
            return calls.call(seed, function, *args)

    def watches_next(self) -> bool:
        self._calls += 1
        gap = _THEN_ONE_IN if self._calls < _AT_LAST_ONE_IN else _AT_LAST_ONE_IN
        return self._calls <= self._watched_until or not self._calls % gap

    def note_a_draw(self) -> None:
        if not self._has_drawn:
            self._has_drawn, self._watched_until = True, self._calls + _FIRST_WATCHED

    def cannot_replay(self, why: str) -> None:
        self._why_not = self._why_not or why

    def warn(self) -> None:
        """Apart from the calls, so that a warning that is raised is not taken for a bad sample."""
        if self._why_not and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"the function in {self._stage}() {self._why_not}, so in threads its results "
                "differ from run to run and after a resume. Draw with torch.rand and its like, "
                "use map(rng=True), or pass loader(processes=n)",
                stacklevel=1,
            )


class Calls(TorchFunctionMode):
    """Some calls of a stage in one thread, since entering a mode costs more than a filter does."""

    def __init__(self, stage: StageDraws) -> None:
        self._stage = stage
        self._seed: Callable[[], int] | None = None
        self._generator: torch.Generator | None = None
        self._has_turn = self._names_numpy = False

    def call(self, seed: Callable[[], int] | None, function: Callable[..., Any], *args: Any) -> Any:
        self._seed, self._generator, self._names_numpy = seed, None, False
        if self._stage.sets_the_state:
            self._take_turn()
        elif self._stage.watches_next():
            return self.watching(function, *args)
        return self.run(function, *args)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        finally:
            if self._has_turn:
                self._has_turn = False
                _turn.release()

    def watching(self, function: Callable[..., Any], *args: Any) -> Any:
        if sys.getprofile():  # the user's profiler comes first
            return self.run(function, *args)
        before = _numpy_place()
        sys.setprofile(self._see)
        try:
            return self.run(function, *args)
        finally:
            sys.setprofile(None)
            # The hook does not see NumPy's calls, and any thread may have moved its state.
            if self._names_numpy and _numpy_place() != before:
                self._stage.cannot_replay("draws from NumPy's global generator")

    def _see(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "return":
            self._names_numpy |= _NUMPY in _generators_named_by(frame)
        elif event == "c_call":
            owner = getattr(called, "__self__", None)
            if owner is _PYTHON:
                self._stage.cannot_replay("draws from Python's global generator")
            elif owner is torch.default_generator:
                self._take_turn()
                if self._generator:
                    self._leave_to_the_global()

    def _take_turn(self) -> None:
        if not self._has_turn:
            self._has_turn = _turn.acquire()

    def _leave_to_the_global(self) -> None:
        self._stage.sets_the_state = True
        self._stage.cannot_replay("seeds or restores torch's global generator")

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _may_draw(function) and (generator := self._generator_for(function, args, kwargs)):
            with contextlib.suppress(TypeError):  # as from `rand_like` in an older torch
                return function(*args, **kwargs | {"generator": generator})
            result = function(*args, **kwargs)
            self._stage.cannot_replay(f"calls {function.__name__}, which takes no generator")
            return result
        return function(*args, **kwargs)

    def _generator_for(self, function: Any, args: Any, kwargs: Any) -> torch.Generator | None:
        is_plain = not kwargs and _PLAIN.issuperset(map(type, args))  # as `torch.rand(())` is
        if not (is_plain or self._draws_from_the_global(function, args, kwargs)):
            return None
        if self._generator is None and not self._has_turn:
            self._stage.note_a_draw()
            if any(torch.default_generator in _generators_named_by(x) for x in _callers()):
                self._take_turn()
            elif self._seed:
                self._generator = torch.Generator().manual_seed(self._seed())
            else:
                self._stage.cannot_replay("draws for several samples at once")
        if self._has_turn:
            self._leave_to_the_global()
            return None
        return self._generator

    def _draws_from_the_global(self, function: Any, args: Any, kwargs: Any) -> bool:
        given = (kwargs.get("generator"), *(x for x in args if isinstance(x, torch.Generator)))
        if any(each not in (None, torch.default_generator) for each in given):
            return False
        if _is_off(function.__name__, args, kwargs):
            return False
        devices = (kwargs.get("device"), *(x.device for x in args if isinstance(x, torch.Tensor)))
        if (device := torch.device(next(filter(None, devices), "cpu"))).type != "cpu":
            self._stage.cannot_replay(f"draws on {device.type}")
        return device.type == "cpu"


@functools.lru_cache(4096)
def _may_draw(function: Any) -> bool:
    """torch tags its random operators. Those of `torch.nn` that are written in Python hide them."""
    name = getattr(function, "__name__", "")
    if "dropout" in name or name in ("gumbel_softmax", "kaiming_uniform_"):
        return True
    # These are tagged for a dropout that inference does not use.
    if name.startswith("__") or "attention" in name or name in ("lstm", "gru", "rnn_tanh"):
        return False
    operator = getattr(torch.ops.aten, name, None)
    overloads = operator.overloads() if operator and hasattr(operator, "overloads") else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(operator, x).tags for x in overloads)


def _is_off(name: str, args: Any, kwargs: Any) -> bool:
    """Whether it is a dropout, or the like, that draws nothing."""
    if "dropout" not in name and "rrelu" not in name:
        return False
    settings = dict(zip(("input", "p", "training"), args)) | kwargs
    return not settings.get("training", settings.get("train")) or settings.get("p") == 0


def _numpy_place() -> Any:
    state: Any = np.random.get_state(legacy=False)
    return [np.asarray(each).tobytes() for each in (*state["state"].values(), state["has_gauss"])]


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not Calls.run.__code__:
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back


def _generators_named_by(frame: FrameType) -> set[Any]:
    """The global generators that the frame's code names, as `np.random.rand` names NumPy's."""
    if id(frame.f_code) not in _owners:
        found: set[Any] = set()
        known, value = frame.f_globals | dict(frame.f_locals), None
        for step in dis.get_instructions(frame.f_code):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                value = vars(value).get(step.argval) if isinstance(value, ModuleType) else None
            else:
                is_a_name = step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST"
                value = known.get(step.argval) if is_a_name else None
            if type(value) is _METHOD and getattr(value, "__self__", None) is _NUMPY:
                found.add(_NUMPY)
            elif any(value is each for each in _TORCH_STATE):
                found.add(torch.default_generator)
        _owners[id(frame.f_code)] = frame.f_code, found
    return _owners[id(frame.f_code)][1]
