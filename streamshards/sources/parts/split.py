"""Deals shards to ranks: whole ones equally, and those left over in equal shares."""

import base64
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .seeking import START, Cursor, Wanted


@dataclass(frozen=True)
class ShardSlice:
    """What is left to read of a shard.

    Each share `(period, first, stop)` keeps the samples whose place modulo `period` lies in
    `range(first, stop)`, and counts them anew for the next share. `marks` are for `OpenPart`.
    """

    shard: int
    shares: tuple[tuple[int, int, int], ...] = ()
    cursor: Cursor = START
    done: frozenset[int] = frozenset()
    marks: tuple[tuple[int, int], ...] = ()

    def wanted(self, places: dict[int, int], first_order: bool) -> Wanted | None:
        """Notes in `places` where in this slice each wanted sample of a shared shard stands."""

        def wants(number: int, place: int) -> bool:
            # Shares by number, as in the first order, are uneven in an unsorted tar.
            place = number if first_order else place
            if number in self.done or self.kept_before(place + 1) == (
                kept := self.kept_before(place)
            ):
                return False
            if self.shares:
                places[number] = kept
            return True

        return wants if self.shares or self.done or self.marks else None

    def kept_before(self, number: int) -> int:
        for period, first, stop in self.shares:
            turns, rest = divmod(number, period)
            number = turns * (stop - first) + min(max(rest, first), stop) - first
        return number

    def dump(self) -> Any:
        if self == ShardSlice(self.shard):
            return self.shard
        shares = [list(share) for share in self.shares]
        done = _pack(self.done, self.cursor[1])
        cursor, marks = list(self.cursor), [list(mark) for mark in self.marks]
        return {
            "shard": self.shard,
            "shares": shares,
            "cursor": cursor,
            "done": done,
            "marks": marks,
        }

    @classmethod
    def load(cls, saved: Any) -> "ShardSlice":
        if isinstance(saved, int):
            return cls(saved)
        offset, run, gaps = [*saved["cursor"], 0][:3]
        marks = tuple((number, mark) for number, mark in saved.get("marks", ()))
        shares = tuple((period, first, stop) for period, first, stop in saved["shares"])
        return cls(saved["shard"], shares, (offset, run, gaps), _unpack(saved["done"], run), marks)


class RankAssignment:
    """One reader's part of `count` pieces of work, which are looked up only when reached."""

    def __init__(
        self, piece: Callable[[int], ShardSlice], count: int, reader: int, readers: int
    ) -> None:
        self._piece = piece
        spare = count % readers
        self._whole = range(reader, count - spare, readers)
        # The spare pieces lie end to end, `readers` slices each. A reader takes `spare` slices.
        first, stop = reader * spare, (reader + 1) * spare
        self._shared = []
        for index in range(first // readers, -(-stop // readers)):
            work, base = piece(count - spare + index), index * readers
            unit = int(np.gcd(spare, readers))
            share = (
                readers // unit,
                max(first - base, 0) // unit,
                min(stop - base, readers) // unit,
            )
            self._shared.append(replace(work, shares=(*work.shares, share)))

    def starting_at(self, index: int) -> Iterator[ShardSlice]:
        yield from map(self._piece, self._whole[index:])
        yield from self._shared[max(0, index - len(self._whole)) :]


def deal_again(pieces: Iterable[Any], reader: int, readers: int) -> list[Any]:
    """Deals dumped work. Begun shards go first and apart, since they are smaller."""
    begun: list[Any] = []
    untouched: list[Any] = []
    for piece in pieces:
        (untouched if isinstance(piece, int) else begun).append(piece)

    def deal(pile: list[Any]) -> list[Any]:
        hand = RankAssignment(
            lambda index: ShardSlice.load(pile[index]), len(pile), reader, readers
        )
        return [work.dump() for work in hand.starting_at(0)]

    return deal(begun) + deal(untouched)


def _pack(numbers: frozenset[int], first: int) -> str:
    if not numbers:
        return ""
    bits = np.zeros(max(numbers) - first + 1, bool)
    bits[np.fromiter(numbers, np.int64) - first] = True
    return base64.b64encode(zlib.compress(np.packbits(bits).tobytes())).decode()


def _unpack(text: str, first: int) -> frozenset[int]:
    if not text:
        return frozenset()
    bits = np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8))
    return frozenset((np.flatnonzero(bits) + first).tolist())
