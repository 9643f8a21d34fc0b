"""The node that reads a rank's shards."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...core.errors import ConfigError
from ...core.item import Item, boundary
from ...core.masking import mask
from ...core.members import Need
from ...core.node import Chunks, Node, StreamContext, in_chunks, unknown_length
from ...core.position import FINISHED, State
from ...core.seeds import permuted, stable_hash
from ..tar.shards import OpenShard, Shards
from .ledger import fresh_state
from .split import RankAssignment, ShardSlice, deal_again
from .window import Opener, Window, item_of


def whole_shards(shards: Shards, context: StreamContext) -> range:
    return range(context.rank, len(shards.urls), context.world_size)


class ShardNode(Node):
    def __init__(self, shards: Shards, needs: tuple[Need, ...], buffer: int, lanes: int) -> None:
        """A `buffer` of 0 keeps the order."""
        self._shards, self._needs, self._buffer = shards, needs, buffer
        self._lanes = max(1, min(lanes, buffer))

    def open(self, context: StreamContext, state: State) -> Chunks:
        state = state or fresh_state()
        works: Iterator[ShardSlice]
        if context.by_shard:
            works = map(ShardSlice, whole_shards(self._shards, context))
        else:
            begun = (ShardSlice.load(saved["work"]) for saved in state["open"])
            works = itertools.chain(begun, self._to_come(state, context))

        def start(work: ShardSlice) -> OpenShard:
            context.scope.check()
            wanted = work.wanted()
            return OpenShard(
                self._shards, work.shard, work.cursor, wanted, self._needs, context.scope
            )

        with contextlib.closing(Opener(works, start)) as opener:
            if context.by_shard:
                yield from in_chunks(_shard_by_shard(opener, context.salt))
                return
            size, lanes = (1, 1) if context.filler else (max(1, self._buffer), self._lanes)
            seed = stable_hash(context.salt, "window", context.reader)
            yield from in_chunks(iter(Window(opener, state, size, lanes, context.salt, seed)))

    def length(self, context: StreamContext) -> float:
        total = 0
        for work in self._to_come(fresh_state(), context):
            try:
                count = self._shards.counts.of(work.shard)
            except ConfigError as error:  # list(loader) asks too, and must not fail for it
                raise unknown_length(str(error)) from None
            if count is None:
                raise unknown_length(
                    f"{mask(self._shards.urls[work.shard])} has no count; pass counts= to "
                    "ss.shards, or run `streamshards index`"
                )
            total += work.kept_before(count)
        return total

    def rescale(self, states: Sequence[State], context: StreamContext) -> State:
        def pieces() -> Iterator[Any]:
            for rank, state in enumerate(states):
                if state == FINISHED:
                    continue
                state = state or fresh_state()
                yield from (saved["work"] for saved in state["open"])
                before = replace(context, rank=rank, world_size=len(states))
                yield from (work.dump() for work in self._to_come(state, before))

        return fresh_state(deal_again(pieces(), context.rank, context.world_size))

    def signature(self) -> Any:
        return {"shard list": self._shards.fingerprint, "shuffle": bool(self._buffer)}

    def _to_come(self, state: dict[str, Any], context: StreamContext) -> Iterator[ShardSlice]:
        if state["plan"] is not None:
            return map(ShardSlice.load, state["plan"])
        count, seed = len(self._shards.urls), stable_hash(context.salt, "shards")

        def piece(index: int) -> ShardSlice:
            return ShardSlice(permuted(index, count, seed) if self._buffer else index)

        return RankAssignment(piece, count, context.reader, context.readers).starting_at(
            state["begun"]
        )


def _shard_by_shard(opener: Opener, salt: int) -> Iterator[tuple[Item, int]]:
    while opener.prepare(1):
        _, shard = opener.take(ahead=1)
        for entry in iter(shard.next, None):
            yield item_of(entry, shard.url, salt, None), getattr(entry, "size", 0)
        opener.release(shard)
        yield boundary(None), 0
