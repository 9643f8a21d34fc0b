"""Any iterable as a source. It resumes by being read again up to the position."""

import itertools
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import torch

from ..contracts.address import Address
from ..contracts.item import Item
from ..contracts.node import Chunks, Node, StreamContext, fixed_layout, unknown_length
from ..contracts.position import State, StoredPosition
from ..contracts.recipe import Origin, Reading
from ..core.digests import sample_marks
from ..core.errors import ConfigError, StateError, bad_sample
from ..core.seeds import scramble, stable_hash
from .python_objects import announce, as_sample, pick_steps


class Iterated(Origin):
    def __init__(self, iterable: Iterable[Any], presplit: bool) -> None:
        self.iterable, self.presplit = iterable, presplit
        self.name = f"<{type(iterable).__name__}>"
        self._read = False

    def __repr__(self) -> str:
        return f"samples({self.name})"

    def node(self, reading: Reading) -> Node:
        return IteratedNode(self, reading.buffer)

    def claim(self) -> bool:
        """False for an iterator that an earlier pass has drawn on."""
        read, self._read = self._read, True
        return not (read and isinstance(self.iterable, Iterator))


class IteratedNode(Node):
    def __init__(self, source: Iterated, buffer: int) -> None:
        self._source, self._buffer = source, buffer

    def open(self, context: StreamContext, state: State) -> Chunks:
        # One at a time: neither their size nor when the next one comes is known.
        for item in self._items(context, state or {}):
            yield [item]

    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        if isinstance(self._source.iterable, Iterator):
            raise StateError(
                "held samples must be read again, but the iterator given to ss.samples can be read "
                "only once; give it an object whose __iter__ starts again, or use an ss.Source"
            )
        return pick_steps(self._items(context, {}), addresses)

    def _items(self, context: StreamContext, state: dict[str, Any]) -> Iterator[Item]:
        done = state.get("done", 0)
        if not self._source.claim():
            if context.filler:
                return
            raise ConfigError(
                "the iterator given to ss.samples can be read only once; for more passes give "
                "it an object whose __iter__ starts again"
            )
        announce(self._source.iterable, context.seed, context.user_epoch)
        first, stride = self._stride(context)
        numbered: Iterable[tuple[int, Any]]
        numbered = itertools.islice(enumerate(self._source.iterable), first, None, stride)
        if self._buffer and not context.filler:
            seed = stable_hash(context.salt, "buffer", context.reader)
            numbered = _shuffled(numbered, self._buffer, seed)
        salt, step, trail = context.salt, 0, [0, 0]
        for step, (number, value) in enumerate(numbered, 1):
            context.scope.check()
            trail = list(map(_extended, trail, sample_marks(value)))
            if step == done:
                self._check_same(state.get("trail", trail), trail)
            elif step > done:
                position = StoredPosition({"done": step, "trail": trail})
                item = Item(None, self._source.name, str(number), salt, position, step)
                item.value = as_sample(value, item)
                if value is None:
                    item.fail(bad_sample(item.url, item.key, "read", "the source gave None"))
                yield item
        if step < done:
            raise StateError(f"the source ends after {step} samples, but {done} were delivered")

    def _check_same(self, saved: list[int], now: list[int]) -> None:
        """Each has a digest of the samples' sure traits, and one of those that may be random."""
        changed = f"{self._source.name} does not start as it did when the state was saved"
        remedy = "If only random content differs, give each sample a __key__"
        if saved[0] != now[0]:
            raise StateError(f"{changed}, so a resume would lose and repeat samples. {remedy}")
        if saved[1] != now[1]:
            warnings.warn(f"{changed}, so samples may be lost and repeated. {remedy}", stacklevel=1)

    def _stride(self, context: StreamContext) -> tuple[int, int]:
        splits_itself = isinstance(self._source.iterable, torch.utils.data.IterableDataset)
        if self._source.presplit:
            return (0, 1) if splits_itself else (context.worker, context.num_workers)
        if splits_itself and context.num_workers > 1:
            raise ConfigError(
                "an IterableDataset may split itself among DataLoader workers, and would be split "
                "twice; pass presplit=True if it does, else use a loader"
            )
        return context.reader, context.readers

    def length(self, context: StreamContext) -> float:
        if not isinstance(self._source.iterable, Sized):
            raise unknown_length("the iterable has no len(), nor any counts")
        first, stride = self._stride(context)
        return len(range(first, len(self._source.iterable), stride))

    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        raise fixed_layout("an iterable")

    def signature(self) -> Any:
        return {"source": self._source.name, "shuffle": self._buffer}


def _extended(digest: int, trait: Any) -> int:
    return zlib.crc32(ascii(trait).encode(), digest)


def _shuffled(values: Iterable[Any], buffer: int, seed: int) -> Iterator[Any]:
    held: list[Any] = []
    draws = itertools.count()

    def draw() -> Any:
        index = scramble(seed, next(draws)) % len(held)
        held[index], held[-1] = held[-1], held[index]
        return held.pop()

    for value in values:
        held.append(value)
        if len(held) >= buffer:
            yield draw()
    while held:
        yield draw()
