"""Reads several shards side by side into a sliding window, and draws samples from it.

Every choice is a function of the data and of a few counters, so the window can be read again
from its shards: no state holds a sample. With one lane and a window of one, order is kept.
"""

import heapq
import math
from bisect import insort
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any

from ...contracts.item import Item
from ...contracts.position import Position
from ...core.errors import ShardError, bad_sample, broken_shard, describe
from ...core.seeds import uniforms
from .ledger import (
    BROKE,
    ENDED,
    OPENED,
    READ,
    RELEASED,
    Ledger,
    LedgerPosition,
    ShardProgress,
    Trace,
)
from .seeking import Entry, OpenPart, mark_of
from .split import ShardSlice

_AT_ONCE = -(1 << 62)


def item_of(entry: Entry | ShardError, part: OpenPart, position: Position | None) -> Item:
    if not isinstance(entry, Entry):
        return Item(None, part.url, None, part.salt, position).fail(entry)
    address = part.number, (entry.number, entry.cursor, mark_of(entry.key, entry.size))
    item = Item(entry.sample, part.url, entry.key, part.salt, position, address)
    if isinstance(problem := entry.problem, Exception):
        return item.fail(bad_sample(part.url, entry.key, "read", describe(problem)), problem)
    return item.fail(bad_sample(part.url, entry.key, "read", problem)) if problem else item


class Opener:
    """Opens shards in turn, a few before they are needed, and closes whatever is left."""

    def __init__(
        self, works: Iterator[ShardSlice], start: Callable[[ShardSlice], OpenPart]
    ) -> None:
        self._works, self._start = works, start
        self._ready: deque[tuple[ShardSlice, OpenPart]] = deque()
        self._open: set[OpenPart] = set()

    def prepare(self, count: int) -> bool:
        """Has up to `count` shards started. False if none is left."""
        while len(self._ready) < count and (work := next(self._works, None)) is not None:
            self._ready.append((work, shard := self._start(work)))
            self._open.add(shard)
        return bool(self._ready)

    def take(self, ahead: int) -> tuple[ShardSlice, OpenPart]:
        self.prepare(ahead + 1)
        return self._ready.popleft()

    def release(self, shard: OpenPart) -> None:
        shard.close()
        self._open.discard(shard)

    def close(self) -> None:
        while self._open:
            self._open.pop().close()


def _trace(entry: Entry) -> Trace:
    return entry.cursor, entry.number, None if entry.problem else entry.key, entry.size


class _Lane:
    """An open shard and its next entry."""

    __slots__ = ("account", "head", "is_shared", "order", "shard", "trace")

    def __init__(self, work: ShardSlice, shard: OpenPart, order: int) -> None:
        self.account, self.shard, self.order = ShardProgress(work), shard, order
        self.is_shared = bool(work.shares)
        self.head: Any = shard.next()
        self.trace: Trace | None = None  # of the head

    def tick(self) -> int:
        if type(self.head) is not Entry:
            return _AT_ONCE
        number: int = self.head.number
        return self.account.base + (self.shard.places[number] if self.is_shared else number)


class Window:
    def __init__(
        self, opener: Opener, state: dict[str, Any], size: int, lanes: int, seed: int
    ) -> None:
        self._opener, self._state, self._size, self._width = opener, state, size, lanes
        self._seed = seed
        self._ledger = Ledger(state)
        self._lanes: list[tuple[int, int, _Lane]] = []
        self._held: list[tuple[int, int, Entry, _Lane]] = []
        self._opened = 0

    def __iter__(self) -> Generator[tuple[Item, int], None, None]:
        self._opener.prepare(max(self._width, len(self._state["open"])))
        for saved in self._state["open"]:
            self._reopen(saved)
        lanes, held, ledger, opener = self._lanes, self._held, self._ledger, self._opener
        size, width, record = self._size, self._width, ledger.events.append
        step, clock = self._state["step"], self._state["clock"]
        draws, more = uniforms(self._seed, step), True
        while True:
            while len(held) < size:
                while more and len(lanes) < width and (more := opener.prepare(1)):
                    self._open(clock)
                if not lanes:
                    break
                tick, order, lane = lanes[0]
                if tick == _AT_ONCE:
                    heapq.heappop(lanes)
                    step += 1
                    next(draws)
                    record((BROKE, lane.account, 0, clock))
                    opener.release(lane.shard)
                    yield item_of(lane.head, lane.shard, LedgerPosition(ledger, step)), 0
                    continue
                clock = tick if tick > clock else clock
                self._hold(lane, tick)
                if type(head := lane.head) is Entry and not lane.is_shared:
                    heapq.heapreplace(lanes, (lane.account.base + head.number, order, lane))
                else:
                    heapq.heappop(lanes)
                    self._queue(lane)
            if not held:
                return
            index = 0
            if size > 1:
                # Leaning to old samples bounds their stay to three windows, and so what a resume
                # must pass over. Once all is read the draw is even.
                draw = next(draws)
                reading = lanes or opener.prepare(1)
                index = int(len(held) * (draw * math.sqrt(draw) if reading else draw))
            _, _, entry, lane = held.pop(index)
            step += 1
            record((RELEASED, lane.account, entry.number, clock))
            yield item_of(entry, lane.shard, LedgerPosition(ledger, step)), entry.size

    def _begin(self) -> _Lane:
        self._opened += 1
        lane = _Lane(*self._opener.take(ahead=min(self._width, 4)), self._opened)
        self._ledger.events.append((OPENED, lane.account, 0, None))
        return lane

    def _open(self, clock: int) -> None:
        lane = self._begin()
        if isinstance(lane.head, Entry):
            lane.account.base = clock - lane.tick()
        self._queue(lane)

    def _reopen(self, saved: dict[str, Any]) -> None:
        lane = self._begin()
        lane.account.base = saved["base"]
        for _ in range(saved["held"]):
            if not isinstance(lane.head, Entry):
                changed = "it has fewer samples than when the state was saved"
                lane.head = lane.head or broken_shard(lane.shard.url, changed)
                break
            self._hold(lane, lane.tick())
        else:
            if saved["ended"]:
                lane.head = None
        self._queue(lane)

    def _hold(self, lane: _Lane, tick: int) -> None:
        entry, held = lane.head, self._held
        if lane.is_shared:
            del lane.shard.places[entry.number]
        if held and (tick, lane.order) < held[-1]:
            insort(held, (tick, lane.order, entry, lane))
        else:
            held.append((tick, lane.order, entry, lane))
        lane.head = head = lane.shard.next()
        trace = lane.trace or _trace(entry)
        lane.trace = _trace(head) if type(head) is Entry else trace
        self._ledger.events.append((READ, lane.account, entry.number, (trace, lane.trace)))

    def _queue(self, lane: _Lane) -> None:
        if lane.head is None:
            self._ledger.events.append((ENDED, lane.account, 0, None))
            self._opener.release(lane.shard)
        else:
            heapq.heappush(self._lanes, (lane.tick(), lane.order, lane))
