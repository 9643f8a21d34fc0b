"""A rank's lanes as one stream. A lane is what a rank would be in a world of that many ranks."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..contracts.item import Chunk, Item
from ..contracts.node import Chunks, Node, StreamContext, opened
from ..contracts.position import State
from ..core.concurrency import CancelScope


class LaneStart(NamedTuple):
    """`steps` is how many values the lane has given in this epoch."""

    context: StreamContext
    state: State = None
    steps: int = 0


def in_turns(node: Node, starts: Sequence[LaneStart], scope: CancelScope) -> Chunks:
    """The lanes' items, each marked with its lane's place among the `starts`."""
    with contextlib.ExitStack() as stack:
        streams = [
            stack.enter_context(opened(node, replace(start.context, scope=scope), start.state))
            for start in starts
        ]
        if len(streams) == 1:
            yield from streams[0]
        else:
            yield from _merged(streams, [start.steps for start in starts])


def next_lane(steps: Sequence[int], lanes: Sequence[int]) -> int:
    """The one that has given the fewest values, and of those the lowest."""
    return min(lanes, key=steps.__getitem__)


def _merged(streams: Sequence[Iterator[Chunk]], steps: list[int]) -> Chunks:
    """A lane that comes to the boundary of an epoch waits there for the others."""
    unread = [deque[Item]() for _ in streams]
    running, waiting = list(range(len(streams))), list[int]()
    out: Chunk = []
    while running or waiting:
        if not running:
            running, waiting, steps = sorted(waiting), [], [0] * len(streams)
        lane = next_lane(steps, running)
        if not unread[lane]:
            yield out  # first, since the lane may have to wait, or fail
            out = []
            unread[lane].extend(next(filter(None, streams[lane]), ()))
            if not unread[lane]:
                running.remove(lane)
                continue
        out.append(item := unread[lane].popleft())
        item.lane = lane
        steps[lane] += item.value is not None
        if item.boundary:
            running.remove(lane)
            waiting.append(lane)
    yield out
