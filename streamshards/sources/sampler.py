"""A map-style dataset in the order of the user's sampler, which also splits it among ranks."""

import contextlib
import copy
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import torch

from ..contracts.address import Address
from ..contracts.item import Item
from ..contracts.node import Chunks, Node, StreamContext, chunked, fixed_layout, unknown_length
from ..contracts.position import State, StoredPosition
from ..core.errors import StateError
from ..core.seeds import salt_again, stable_hash
from .indexed import Indexed
from .python_objects import announce, pick_steps


class _Repeats:
    """How often each index has come. Those of a dataset with a length take a byte each."""

    def __init__(self, source: Indexed) -> None:
        self._numbers, self._others = bytearray(), Counter[str]()
        with contextlib.suppress(TypeError):
            self._numbers = bytearray(min(len(source), 1 << 30))

    def before(self, key: str) -> int:
        if key.isdecimal() and (index := int(key)) < len(self._numbers):
            self._numbers[index] = (self._numbers[index] + 1) % 256
            return (self._numbers[index] - 1) % 256
        self._others[key] += 1
        return self._others[key] - 1


class SampledNode(Node):
    def __init__(self, source: Indexed, sampler: Any) -> None:
        self._source, self._order = source, sampler

    def open(self, context: StreamContext, state: State) -> Chunks:
        yield from chunked(self._items(context, state or {"done": 0, "digest": 0}))

    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        return pick_steps(self._items(context, {"done": 0, "digest": 0}), addresses)

    def _items(self, context: StreamContext, state: dict[str, int]) -> Iterator[Item]:
        salt, epoch, digest, step = context.salt, context.user_epoch, 0, 0
        repeats = _Repeats(self._source)
        indices = itertools.islice(
            self._sampler(context), context.worker, None, context.num_workers
        )
        for step, index in enumerate(indices, 1):
            item = self._source.item(index, context, epoch)
            digest = stable_hash(digest, item.key) >> 11
            item.salt = salt_again(
                salt, 0 if context.first_order else repeats.before(item.key or "")
            )
            if step == state["done"] and digest != state["digest"]:
                step = 0
                break
            if step > state["done"]:
                item.position = StoredPosition({"done": step, "digest": digest})
                item.address = step
                yield item
        if step < state["done"]:
            raise StateError(
                "the sampler's order differs from that of the saved run; "
                "it must depend only on its seed and on set_epoch"
            )

    def _sampler(self, context: StreamContext) -> Any:
        """torch's samplers are seeded on a copy, so that an epoch can be replayed."""
        sampler = self._order
        announce(sampler, context.seed, context.user_epoch)
        if isinstance(sampler, torch.utils.data.DistributedSampler):
            sampler = copy.copy(sampler)
            sampler.seed += context.seed
        elif isinstance(sampler, torch.utils.data.Sampler) and hasattr(sampler, "generator"):
            own = sampler.generator and sampler.generator.initial_seed()
            seed = stable_hash(context.salt, own, context.rank)
            sampler = copy.copy(sampler)
            sampler.generator = torch.Generator().manual_seed(seed)
        return sampler

    def length(self, context: StreamContext) -> float:
        if not isinstance(self._order, Sized):
            raise unknown_length("the sampler has no len()")
        return len(self._order)

    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        raise fixed_layout("a sampler owns the split, so it")

    def signature(self) -> Any:
        return {
            "source": self._source.fingerprint(),
            "sampler": type(self._order).__name__,
        }
