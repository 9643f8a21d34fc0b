"""The position in a list of shards.

The reader runs ahead of what was delivered, so it only writes down what it does. The ledger
replays that record as far as the last delivered sample, and so knows what is left.
"""

from collections import deque
from dataclasses import replace
from typing import Any, TypeAlias

from ...contracts.position import State
from .seeking import Cursor, mark_of
from .split import ShardSlice

# Events are (kind, account, sample number, detail). The detail of a READ is the traces of that
# sample and of the next; that of a RELEASED or a BROKE is the clock.
OPENED, READ, ENDED, RELEASED, BROKE = range(5)
# A sample's cursor, number, key and size. A bad sample has no key here.
Trace: TypeAlias = tuple[Cursor, int, str | None, int]


class ShardProgress:
    """An open shard as of the last replayed event. `base` places its samples on the clock."""

    def __init__(self, work: ShardSlice) -> None:
        self.work, self.done = work, set(work.done)
        self.held: dict[int, Trace] = {}
        self.latest: Trace | None = None
        self.base = 0
        self.ended = False

    def dump(self) -> dict[str, Any]:
        work = self.work
        if self.latest:
            # Cursors only grow, so that of the oldest held sample lies before all that is left.
            oldest = next(iter(self.held.values()), self.latest)
            self.done = {number for number in self.done if number >= oldest[0][1]}
            newest = next(reversed(self.held.values()), self.latest)
            ends = dict.fromkeys((oldest, newest if self.latest[1] in self.done else self.latest))
            marks = tuple((n, mark_of(key, size)) for _, n, key, size in ends if key is not None)
            work = replace(work, cursor=oldest[0], done=frozenset(self.done), marks=marks)
        return {"work": work.dump(), "held": len(self.held), "base": self.base, "ended": self.ended}


class Ledger:
    def __init__(self, state: dict[str, Any]) -> None:
        self.events: deque[tuple[int, ShardProgress, int, Any]] = deque()
        self._plan: list[Any] | None = state["plan"]
        self._step: int = state["step"]
        self._clock: int = state["clock"]
        # Shards that the state holds open are announced again.
        self._begun: int = state["begun"] - len(state["open"])
        self._open: dict[ShardProgress, None] = {}

    def advance(self, step: int) -> None:
        while self._step < step:
            kind, account, number, detail = self.events.popleft()
            if kind == READ:
                account.held[number], account.latest = detail
                continue
            if kind == RELEASED:
                del account.held[number]
                account.done.add(number)
                self._step, self._clock = self._step + 1, detail
            elif kind == OPENED:
                self._open[account] = None
                self._begun += 1
            else:
                account.ended = True
                if kind == BROKE:
                    self._step, self._clock = self._step + 1, detail
            if account.ended and not account.held:
                del self._open[account]

    def dump(self) -> State:
        return {
            "step": self._step,
            "clock": self._clock,
            "open": [account.dump() for account in self._open],
            "begun": self._begun if self._plan is None else 0,
            "plan": None if self._plan is None else self._plan[self._begun :],
        }


class LedgerPosition:
    """The position after `step` items."""

    __slots__ = ("_ledger", "_step")

    def __init__(self, ledger: Ledger, step: int) -> None:
        self._ledger, self._step = ledger, step

    def settle(self) -> None:
        self._ledger.advance(self._step)

    def dump(self) -> State:
        self.settle()
        return self._ledger.dump()


def fresh_state(plan: list[Any] | None = None) -> dict[str, Any]:
    """`plan` lists the work to come. None stands for the deal that seed and rank imply."""
    return {"step": 0, "clock": 0, "open": [], "begun": 0, "plan": plan}
