"""Any iterable as a source. It resumes by being read again up to the position."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import torch

from ..core.errors import ConfigError, StateError, bad_sample
from ..core.item import Item
from ..core.node import Chunks, Node, StreamContext, fixed_layout, unknown_length
from ..core.position import State, StoredPosition
from ..core.seeds import scramble, stable_hash
from .iterable import Iterated
from .map_style import announce, as_sample


class IteratedNode(Node):
    def __init__(self, source: Iterated, buffer: int) -> None:
        self._source, self._buffer = source, buffer

    def open(self, context: StreamContext, state: State) -> Chunks:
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
        done, salt, step = state["done"] if state else 0, context.salt, 0
        for step, (number, value) in enumerate(numbered, 1):
            context.scope.check()
            if step > done:
                item = Item(
                    None, self._source.name, str(number), salt, StoredPosition({"done": step})
                )
                item.value = as_sample(value, item)
                if value is None:
                    item.fail(bad_sample(item.url, item.key, "read", "the source gave None"))
                # One at a time: neither their size nor when the next one comes is known.
                yield [item]
        if step < done:
            raise StateError(f"the source ends after {step} samples, but {done} were delivered")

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
