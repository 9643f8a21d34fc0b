"""The columns of a caption job, and the retries of flagged captions that decide them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ...sidecars.rows import FLAGS
from ..engine.calls import ABSENT, COUNT
from .checks import Cut, flags_of

TRIES = "_tries"
RETRY_TEMPERATURE = 0.7  # the least, since a greedy model would only say the same again
# Is given a caption's name, the number of the try from 0, and some samples by their place.
Ask: TypeAlias = Callable[[str, int, list[int]], Sequence[Any]]


class Unparsed(Cut):
    """Structured output that was cut. It is stored as null."""


class _Answer(NamedTuple):
    value: Any
    flags: list[str]
    tries: int


@dataclass(frozen=True)
class Columns:
    names: tuple[str, ...]
    retries: int
    structured: bool = False

    @property
    def types(self) -> dict[str, Any]:
        kinds = {"": dict if self.structured else str, FLAGS: list[str], TRIES: int}
        return {f"{name}{ending}": kind for name in self.names for ending, kind in kinds.items()}

    def wants_retry(self, row: Mapping[str, Any]) -> bool:
        return any(self._is_open(_stored(row, name)) for name in self.names)

    def of(self, batch: Mapping[str, Any], ask: Ask) -> dict[str, list[Any]]:
        """`ask` gives a caption or an exception for each sample."""
        alts, used = batch["text"], batch["used text"]
        before = batch.get("__before__") or [None] * len(alts)
        errors: dict[int, Exception] = {}
        labels = [list(each) for each in batch["labels"]]
        columns: dict[str, list[Any]] = {"__alt__": alts, COUNT: labels}
        for name in self.names:
            answers = [_stored(row, name) if row else _Answer(None, [], 0) for row in before]
            for attempt in range(self.retries + 1):
                places = [
                    place
                    for place, answer in enumerate(answers)
                    if answer.tries == attempt and self._is_open(answer) and place not in errors
                ]
                for place, value in zip(places, ask(name, attempt, places) if places else ()):
                    if isinstance(value, Exception) and not attempt:
                        errors[place] = value
                    else:
                        answers[place] = self._better(answers[place], value, used[place])
            columns[name] = [errors.get(n, answer.value) for n, answer in enumerate(answers)]
            columns[name + FLAGS] = [answer.flags or ABSENT for answer in answers]
            columns[name + TRIES] = [
                a.tries if a.flags and a.tries > 1 else ABSENT for a in answers
            ]
            for own, answer in zip(labels, answers):
                own += [f"flag {flag}" for flag in answer.flags]
        return columns

    def _is_open(self, answer: _Answer) -> bool:
        return not answer.tries or (bool(answer.flags) and answer.tries <= self.retries)

    def _better(self, old: _Answer, value: Any, alt: str) -> _Answer:
        """The first with the fewest flags."""
        if isinstance(value, Unparsed):
            value, flags = None, ["cut"]
        else:
            flags = flags_of(value, alt)
        if isinstance(value, Exception) or (old.tries and _badness(flags) >= _badness(old.flags)):
            return old._replace(tries=old.tries + 1)
        return _Answer(value, flags, old.tries + 1)


def _badness(flags: list[str]) -> tuple[bool, int]:
    return "empty" in flags or "refusal" in flags, len(flags)


def _stored(row: Mapping[str, Any], name: str) -> _Answer:
    return _Answer(row.get(name), row.get(name + FLAGS) or [], row.get(name + TRIES) or 1)
