"""The origin and the node that read a rank's parts of a source."""

import contextlib
import functools
import itertools
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...contracts.address import Address
from ...contracts.item import Item, boundary
from ...contracts.node import Chunks, Node, StreamContext, difference, fetch_by_group, in_chunks
from ...contracts.position import FINISHED, State
from ...contracts.recipe import Origin, Reading
from ...core.digests import Identity, digest_of
from ...core.errors import StateError
from ...core.seeds import permuted, salt_again, stable_hash
from ...core.urls import local_path
from .ledger import fresh_state
from .listing_identity import identity_of
from .seeking import Entry, OpenPart, PartRequest, SeekingSource
from .split import RankAssignment, ShardSlice, deal_again
from .window import Opener, Window, item_of

_MOST_SIZES = 64


class Parts(Origin):
    def __init__(self, source: SeekingSource) -> None:
        self.source, self.urls, self.limits = source, source.urls, source.limits

    def __repr__(self) -> str:
        return repr(self.source)

    def node(self, reading: Reading) -> Node:
        return PartsNode(self.source, reading)

    def for_job(self, known: Sequence[str], is_older: bool) -> SeekingSource:
        return self.source.for_job(known, is_older)

    def identity(self) -> Identity:
        """It glimpses some local files. Only a begun part is sure to matter."""
        some = self.urls[:: -(-len(self.urls) // _MOST_SIZES)]
        paths = [path for path in map(local_path, some) if path and os.path.isfile(path)]
        return self._listing._replace(likely=digest_of(map(_glimpse, paths)) if paths else "")

    @functools.cached_property
    def _listing(self) -> Identity:
        return identity_of(self.urls, self.source.pairing())

    def size_on_all_ranks(self) -> str:
        # Not the URLs themselves, which may differ from machine to machine.
        return f"{len(self.urls)} shards"


class PartsNode(Node):
    def __init__(self, source: SeekingSource, reading: Reading) -> None:
        self._source, self._needs, self._buffer = source, reading.needs, reading.buffer
        self._lanes = max(1, min(reading.open_parts, reading.buffer))
        self._identity: dict[str, Any] | None = None  # as the latest pass found it

    def open(self, context: StreamContext, state: State) -> Chunks:
        if not context.filler:
            known, self._identity = self._identity, self._source.identity()
            if state and known and known != self._identity:
                raise StateError(f"the source has changed: {difference(known, self._identity)}")
        state = state or fresh_state()
        works: Iterator[ShardSlice]
        if context.by_shard:
            works = map(ShardSlice, context.whole_parts(len(self._source.urls)))
        else:
            begun = (ShardSlice.load(saved["work"]) for saved in state["open"])
            works = itertools.chain(begun, self._to_come(state, context))

        start = functools.partial(self._open_part, context=context)
        with contextlib.closing(Opener(works, start)) as opener:
            if context.by_shard:
                yield from in_chunks(_part_by_part(opener))
                return
            size, lanes = (1, 1) if context.filler else (max(1, self._buffer), self._lanes)
            seed = stable_hash(context.salt, "window", context.reader)
            yield from in_chunks(iter(Window(opener, state, size, lanes, seed)))

    def fetch(self, context: StreamContext, addresses: Sequence[Address]) -> list[Item]:
        return fetch_by_group(addresses, lambda part, inner: self._fetch_in(part, inner, context))

    def _fetch_in(self, number: int, places: list[Address], context: StreamContext) -> list[Item]:
        """One reading for all, since a pipe or a compressed shard cannot be sought in."""
        marks = {sample: mark for sample, _, mark in places}
        start = min(cursor for _, cursor, _ in places)
        request = PartRequest(number, start, lambda n, _: n in marks, self._needs, context.scope)
        salt = self._salt(number, context)
        found: dict[int, Item] = {}
        with contextlib.closing(OpenPart(self._source, request, salt, marks)) as part:
            while len(found) < len(marks):
                context.scope.check()
                if not isinstance(entry := part.next(), Entry):
                    raise StateError(f"the held samples cannot be read again: {entry}") from entry
                found[entry.number] = item_of(entry, part, None)
        return [found[sample] for sample in marks]

    def _open_part(self, work: ShardSlice, context: StreamContext) -> OpenPart:
        context.scope.check()
        places: dict[int, int] = {}
        wanted = work.wanted(places, context.first_order)
        request = PartRequest(work.shard, work.cursor, wanted, self._needs, context.scope)
        part = OpenPart(self._source, request, self._salt(work.shard, context), dict(work.marks))
        part.places = places
        return part

    def _salt(self, part: int, context: StreamContext) -> int:
        repeats = 0 if context.first_order else self._source.namesakes_before(part)
        return salt_again(context.salt, repeats)

    def length(self, context: StreamContext) -> float:
        works = self._to_come(fresh_state(), context)
        return sum(work.kept_before(self._source.count_at(work.shard)) for work in works)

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
        self._identity = self._identity or self._source.identity()
        return {**self._identity, "shuffle": bool(self._buffer)}

    def _to_come(self, state: dict[str, Any], context: StreamContext) -> Iterator[ShardSlice]:
        if state["plan"] is not None:
            return map(ShardSlice.load, state["plan"])
        count, seed = len(self._source.urls), stable_hash(context.salt, "shards")

        def piece(index: int) -> ShardSlice:
            return ShardSlice(permuted(index, count, seed) if self._buffer else index)

        return RankAssignment(piece, count, context.reader, context.readers).starting_at(
            state["begun"]
        )


def _glimpse(path: str) -> Any:
    """Its size, and a little of its start and its middle."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        return size, [zlib.crc32(os.pread(file.fileno(), 4096, at)) for at in (0, size // 2)]
    return None


def _part_by_part(opener: Opener) -> Iterator[tuple[Item, int]]:
    while opener.prepare(1):
        _, part = opener.take(ahead=1)
        for entry in iter(part.next, None):
            yield item_of(entry, part, None), getattr(entry, "size", 0)
        opener.release(part)
        yield boundary(None), 0
