"""Where an item came from, which is what a state holds in the item's place.

An address is made of tuples, numbers and text. Each node gives addresses to its items, built
from those of the node that it reads, and `Node.fetch` turns them into the items again.
"""

import base64
import json
import zlib
from typing import Any, TypeAlias

Address: TypeAlias = Any


class Shared:
    """A large piece of many addresses, which is saved only once."""

    __slots__ = ("content",)

    def __init__(self, content: Any) -> None:
        self.content = content


def pack_addresses(content: Any) -> str:
    """Compact text for any nest of addresses."""
    pieces, numbers = [content], dict[Shared, int]()

    def refer(shared: Shared) -> dict[str, int]:
        if shared not in numbers:
            numbers[shared] = len(pieces)
            pieces.append(shared.content)
        return {"piece": numbers[shared]}

    # The list grows as it is gone through, so a long chain of pieces needs no recursion.
    lines = [json.dumps(piece, default=refer, separators=(",", ":")) for piece in pieces]
    return base64.b64encode(zlib.compress("\n".join(lines).encode())).decode()


def unpack_addresses(text: str) -> Any:
    """All sequences come back as tuples."""
    lines = zlib.decompress(base64.b64decode(text)).splitlines()
    pieces = [Shared(None) for _ in lines]

    def rebuilt(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(rebuilt, value))
        return pieces[value["piece"]] if isinstance(value, dict) else value

    for piece, line in zip(pieces, lines):
        piece.content = rebuilt(json.loads(line))
    return pieces[0].content
