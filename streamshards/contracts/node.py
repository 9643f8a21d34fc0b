"""A running pipeline is a tree of nodes, each a stream of chunks that can start from a state."""

import contextlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from ..core.concurrency import CancelScope
from ..core.errors import FixedLayoutError, StateError
from ..core.seeds import stable_hash
from .address import Address
from .item import Chunk, Item
from .position import FINISHED, State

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
    first_epoch: int = 0  # under `epoch_samples`, the one with which the stream began
    first_order: bool = False  # a state of the first release goes on in that release's order
    endless: bool = False  # `epoch_samples` will repeat whatever ends
    checking: bool = False  # for `check_resume`: operators are saved after each item
    first_lane: bool = True  # of this rank, and so the one whose passes are counted
    # Under `epoch_samples`: whether the stages further on leave nothing of this stream.
    is_in_vain: Callable[[CancelScope], bool] | None = None
    trial_rounds: int = 0  # in the reading that finds that out, an endless repeat has so many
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

    def whole_parts(self, count: int) -> range:
        """This rank's parts for `by_shard`."""
        return range(self.rank, count, self.world_size)

    def below(self, *path: int | str) -> "StreamContext":
        return replace(self, path=self.path + path)


class Node(ABC):
    chunk_items = CHUNK_ITEMS  # the most that it gathers before it passes them on

    @abstractmethod
    def open(self, context: StreamContext, state: State) -> Chunks:
        """The stream from `state` on. Closing it releases all that it holds."""

    @abstractmethod
    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        """The items of these distinct addresses, in their order. Some may have failed this time."""

    @abstractmethod
    def length(self, context: StreamContext) -> float:
        """The exact number of values, or infinity. Raises TypeError if it is not known."""

    @abstractmethod
    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        """This rank's part of what is left, given the states of all ranks of another layout."""

    @abstractmethod
    def signature(self) -> Any:
        """JSON that must be equal for a state to fit."""

    def tuning(self) -> Any:
        """The settings that decide the order, and that may yet change between two runs."""
        return None


class Wrapper(Node):
    """A node that keeps no state of its own."""

    def __init__(self, upstream: Node) -> None:
        self.upstream = upstream

    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        return self.upstream.fetch(context, addresses)

    def length(self, context: StreamContext) -> float:
        return self.upstream.length(context)

    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        return self.upstream.rescale(states, context)

    def signature(self) -> Any:
        return self.upstream.signature()

    def tuning(self) -> Any:
        return self.upstream.tuning()


def opened(node: Node, context: StreamContext, state: State) -> contextlib.closing[Chunks]:
    return contextlib.closing(_nothing() if state == FINISHED else node.open(context, state))


def inner_state(state: State, index: int = 0) -> State:
    return state["inner"][index] if isinstance(state, dict) else state


def fetch_by_group(
    addresses: Sequence[tuple[Any, Address]], fetch: Callable[[Any, list[Address]], list[Item]]
) -> list[Item]:
    """For addresses that start with the number of a round, a part or the like."""
    groups: dict[Any, list[Address]] = {}
    for number, address in addresses:
        groups.setdefault(number, []).append(address)
    found = {number: iter(fetch(number, inner)) for number, inner in groups.items()}
    return [next(found[number]) for number, _ in addresses]


def fetch_whole(
    node: Node, context: StreamContext, addresses: Iterable[Address]
) -> dict[Address, Item]:
    """Each item has a value, or is `gone`. An address may come more than once."""
    distinct = list(dict.fromkeys(addresses))
    items = node.fetch(context, distinct) if distinct else []
    for item in items:
        if item.value is None and item.count:
            why = item.error or f"a stage now drops key {item.key!r}"
            raise StateError(
                f"an item that was held when the state was saved cannot be made again: {why}"
            ) from item.error
    return dict(zip(distinct, items))


def endless_or_unknown(upstream: Node, context: StreamContext, why: str) -> float:
    """The length after a stage that may give any number of items."""
    with contextlib.suppress(TypeError):
        if upstream.length(context) == math.inf:
            return math.inf
    raise unknown_length(why)


def difference(saved: Any, now: Any, where: str = "the recipe") -> str:
    """The innermost place at which two signatures differ."""
    if isinstance(saved, list) and isinstance(now, list) and len(saved) == len(now):
        saved, now = ({f"part {n}": part for n, part in enumerate(each)} for each in (saved, now))
    if isinstance(saved, dict) and isinstance(now, dict) and saved.keys() == now.keys():
        name = next(name for name in now if saved[name] != now[name])
        return difference(saved[name], now[name], name)
    return f"for {where} it has {saved}, the loader {now}"


def unknown_length(why: str) -> TypeError:
    return TypeError(
        f"the length is not known: {why}. loader(epoch_samples=N) gives a length whatever comes "
        "before a plain batch(), but not with by=, cost=, pack() or apply()"
    )


def fixed_layout(what: str) -> StateError:
    return FixedLayoutError(f"{what} resumes only on the world size that saved the state")


def chunked(items: Iterable[Item], most: int = CHUNK_ITEMS) -> Chunks:
    return in_chunks(zip(items, itertools.repeat(0)), most)


def chunked_by_samples(items: Iterable[Item], most: int = CHUNK_ITEMS) -> Chunks:
    """For items that may each stand for many samples."""
    share = 2 * _CHUNK_BYTES // CHUNK_ITEMS
    return in_chunks(((item, share * (item.count or 1)) for item in items), most)


def one_value_each(chunks: Iterable[Chunk], finish: Callable[[Item], Item] | None = None) -> Chunks:
    """Finishes each item, and gives one value to a chunk, since `prefetch` counts chunks."""
    for chunk in chunks:
        start = 0
        for end, item in enumerate(chunk, 1):
            if (finish(item) if finish else item).value is not None or end == len(chunk):
                yield chunk[start:end]
                start = end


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
