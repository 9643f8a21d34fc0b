"""A running pipeline is a tree of nodes, each a stream of chunks that can start from a state."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from .concurrency import CancelScope
from .errors import StateError
from .item import Chunk, Item
from .position import FINISHED, State
from .seeds import stable_hash

Chunks: TypeAlias = Generator[Chunk, None, None]
CHUNK_ITEMS, _CHUNK_BYTES = 64, 3 << 20


@dataclass(frozen=True, kw_only=True)
class StreamContext:
    """Whose stream is opened, for which epoch, and how."""

    rank: int
    world_size: int
    seed: int
    epoch: int
    path: tuple[int | str, ...] = ()  # the rounds and the parts of mixes that lead here
    worker: int = 0
    num_workers: int = 1  # of a torch DataLoader
    skipping: bool = False
    pad: bool = False
    filler: bool = False  # a second reading, which only supplies padding
    by_shard: bool = False
    scope: CancelScope = field(default_factory=CancelScope)

    @property
    def salt(self) -> int:
        return stable_hash(self.seed, self.epoch, *self.path)

    @property
    def reader(self) -> int:
        return self.rank * self.num_workers + self.worker

    @property
    def readers(self) -> int:
        return self.world_size * self.num_workers

    @property
    def user_epoch(self) -> int:
        """For `set_epoch` of samplers and datasets. It differs in each round of a repeat."""
        rounds = [int(number) for kind, number in zip(self.path, self.path[1:]) if kind == "round"]
        return stable_hash(self.epoch, *rounds) >> 34 if any(rounds) else self.epoch

    def below(self, *path: int | str) -> "StreamContext":
        return replace(self, path=self.path + path)


class Node(ABC):
    @abstractmethod
    def open(self, context: StreamContext, state: State) -> Chunks:
        """The stream from `state` on. Closing it releases all that it holds."""

    @abstractmethod
    def length(self, context: StreamContext) -> float:
        """The exact number of values, or infinity. Raises TypeError if it is not known."""

    @abstractmethod
    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        """This rank's part of what is left, given the states of all ranks of another layout."""

    @abstractmethod
    def signature(self) -> Any:
        """JSON that must be equal for a state to fit."""


class Wrapper(Node):
    """A node that keeps no state of its own."""

    def __init__(self, upstream: Node) -> None:
        self.upstream = upstream

    def length(self, context: StreamContext) -> float:
        return self.upstream.length(context)

    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        return self.upstream.rescale(states, context)

    def signature(self) -> Any:
        return self.upstream.signature()


def opened(node: Node, context: StreamContext, state: State) -> contextlib.closing[Chunks]:
    return contextlib.closing(_nothing() if state == FINISHED else node.open(context, state))


def inner_state(state: State, index: int = 0) -> State:
    return state["inner"][index] if isinstance(state, dict) else state


def unknown_length(why: str) -> TypeError:
    return TypeError(
        f"the length is not known: {why}. loader(epoch_samples=N) gives any pipeline a length"
    )


def fixed_layout(what: str) -> StateError:
    return StateError(f"{what} resumes only on the world size that saved the state")


def chunked(items: Iterable[Item], most: int = CHUNK_ITEMS) -> Chunks:
    return in_chunks(zip(items, itertools.repeat(0)), most)


def in_chunks(sized_items: Iterable[tuple[Item, int]], most: int = CHUNK_ITEMS) -> Chunks:
    """Takes items and their bytes. Starts small, so that the first does not wait for many."""
    chunk: Chunk = []
    count, room = 1, _CHUNK_BYTES
    try:
        for item, size in sized_items:
            chunk.append(item)
            room -= size
            if room < 0 or len(chunk) >= count or item.boundary:
                yield chunk
                chunk, count, room = [], min(2 * count, most), _CHUNK_BYTES
    except Exception:
        yield chunk
        raise
    if chunk:
        yield chunk


def _nothing() -> Chunks:
    yield from ()
