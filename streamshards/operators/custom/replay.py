"""An operator's pass, and the position in it.

Positions ride with the items through the prefetch queue, and a state may be too large to copy for
each. So a position is the last snapshot and the number of steps since. A resume restores the
snapshot, and passes over those steps. A step is an output or a bad sample.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...contracts.address import Address, pack_addresses, unpack_addresses
from ...contracts.item import Item
from ...contracts.node import Node, StreamContext, fetch_whole, inner_state
from ...contracts.position import Position, State, StoredPosition
from ...core.errors import ShardError, StateError
from .runner import PushedItem, Runner, Snapshot

_LEAST_GAP, _LARGE_STATE = 8, 4096
_DEALT_AT_ONCE = 1024


class Packed(NamedTuple):
    """What a state packs. `dealt` is to be pushed first, and `waiting` is for a rescale.

    `tuning` is a digest of the settings under which a replay goes as the run did.
    """

    snapshot: Any = None
    inputs: int = 0
    dealt: tuple[Address, ...] = ()
    tuning: int = 0
    steps: int = 0
    trail: int = 0
    waiting: tuple[Address, ...] | None = None

    @classmethod
    def of(cls, state: State) -> "Packed":
        return cls(*unpack_addresses(state["operator"]))

    def dump(self, epoch: int, *inner: State) -> State:
        """`inner` is where the input stood at the snapshot and, if elastic, where it stands."""
        return {"epoch": epoch, "operator": pack_addresses(self), "inner": list(inner)}


@dataclass
class _Base:
    """A snapshot, and the items that were pushed to the operator since."""

    saved: Packed
    epoch: int
    upstream: Position
    pushes: list[PushedItem]

    @functools.cached_property
    def upstream_state(self) -> State:
        """Kept, since a position cannot be dumped again once a later one has been."""
        return self.upstream.dump()


class _Since(NamedTuple):
    base: _Base
    steps: int
    trail: int
    upstream: Position | None  # None unless elastic
    pushes: int
    outputs: int
    dealt: int

    def settle(self) -> None:
        self.base.upstream.settle()

    def dump(self) -> State:
        base = self.base
        saved = base.saved._replace(steps=self.steps, trail=self.trail)
        if self.upstream is None:
            return saved.dump(base.epoch, base.upstream_state)
        held = [each.address for each in base.pushes[: self.pushes] if each.left_at > self.outputs]
        saved = saved._replace(waiting=(*held, *saved.dealt[self.dealt :]))
        return saved.dump(base.epoch, base.upstream_state, self.upstream.dump())


class OperatorPass:
    def __init__(
        self,
        upstream: Node,
        new_runner: Callable[[int], Runner],
        elastic: bool,
        context: StreamContext,
        state: State,
        tuning: int,
    ) -> None:
        self._upstream, self._new_runner, self._elastic = upstream, new_runner, elastic
        self._context, self._epoch, self._tuning = context, context.epoch, tuning
        # After `set_epoch` only the place in the input still holds.
        saved = Packed.of(state) if state and state["epoch"] == context.epoch else Packed()
        self._runner = new_runner(self._epoch)
        self._latest: Position = StoredPosition(inner_state(state))
        self._inputs, self._dealt, self._dealt_done = saved.inputs, saved.dealt, 0
        self._to_pass, self._expected = saved.steps, saved.trail
        if saved.snapshot is None:
            self._snapshot()
        else:
            snapshot = Snapshot(*saved.snapshot)
            held = (address for address, _, _ in snapshot.held)
            self._runner.restore(snapshot, fetch_whole(upstream, context, held))
            self._rebase(snapshot)

    def items(self, inputs: Iterator[Item]) -> Iterator[Item]:
        for item in self._after_dealt(inputs):
            if item.boundary:
                yield from self._cross(item)
                continue
            placed, item.position = item.position, None
            self._latest = self._latest if placed is None else placed
            if item.value is not None:
                yield from self._steps(self._runner.push(item))
            elif item.error and placed is not None:
                yield from self._steps(iter([item]))
            elif not self._to_pass:
                yield item
            if placed is not None or self._context.by_shard:
                self._inputs += 1
                if not self._to_pass and self._is_due(item):
                    yield _rider(self._snapshot(), self._position())
        yield from self._flush()
        yield _rider(self._runner.uncounted(), None)

    def _after_dealt(self, inputs: Iterator[Item]) -> Iterator[Item]:
        dealt = self._dealt
        for start in range(0, len(dealt), _DEALT_AT_ONCE):
            addresses = dealt[start : start + _DEALT_AT_ONCE]
            items = self._upstream.fetch(self._context, addresses)[::-1]
            for address in addresses:
                item = items.pop()
                item.address, item.position = address, self._latest
                self._dealt_done += 1
                yield item
        yield from inputs

    def _cross(self, boundary: Item) -> Iterator[Item]:
        yield from self._flush()
        if self._context.by_shard:
            self._runner.end_shard()
        else:
            yield _rider(self._runner.uncounted(), None)
            self._epoch, self._inputs = self._epoch + 1, 0
            self._runner = self._new_runner(self._epoch)
        self._latest = self._latest if boundary.position is None else boundary.position
        yield _rider(self._snapshot(), None)
        boundary.position = self._position()
        yield boundary

    def _flush(self) -> Iterator[Item]:
        yield from self._steps(self._runner.flush())
        if self._to_pass:
            raise self._diverged()

    def _steps(self, items: Iterator[Item]) -> Iterator[Item]:
        for item in items:
            self._steps_done += 1
            if not self._to_pass:
                item.position = self._position()
                yield item
                continue
            self._to_pass -= 1
            if not self._to_pass and self._runner.trail != self._expected:
                raise self._diverged() from item.error

    def _is_due(self, item: Item) -> bool:
        """Gaps start short, so that a state that cannot be saved is refused at once."""
        base = self._base.saved
        size, held = base.snapshot.size, len(base.snapshot.held)
        # A fault may not come again, so a resume should not have to meet it.
        if isinstance(item.error, ShardError) or (item.error and size <= _LARGE_STATE):
            return True
        gap = min(base.inputs, max(_LEAST_GAP, min(size, _LARGE_STATE) // 4, held // 4))
        return self._context.checking or self._inputs - base.inputs >= gap

    def _snapshot(self) -> int:
        snapshot, dropped = self._runner.snapshot()
        self._rebase(snapshot)
        return dropped

    def _rebase(self, snapshot: Snapshot) -> None:
        self._dealt, self._dealt_done = self._dealt[self._dealt_done :], 0
        saved = Packed(snapshot, self._inputs, self._dealt, self._tuning)
        self._base = _Base(saved, self._epoch, self._latest, self._runner.pushes)
        self._steps_done = 0

    def _position(self) -> Position:
        runner, upstream = self._runner, self._latest if self._elastic else None
        counts = len(runner.pushes), runner.outputs, self._dealt_done
        return _Since(self._base, self._steps_done, runner.trail, upstream, *counts)

    def _diverged(self) -> StateError:
        return StateError(
            f"{self._runner.name} does not do again what it did before the state was saved. Its "
            "settings, the data or a stage before it changed, or its state_dict() is incomplete"
        )


def _rider(dropped: int, position: Position | None) -> Item:
    item = Item(None, "", None, 0, position)
    item.count = dropped
    return item
