"""Where a stream stands."""

from typing import Any, Final, NamedTuple, Protocol, TypeAlias

# JSON that says what is left to do. None is "all of it".
State: TypeAlias = Any
FINISHED: Final = "finished"


class Position(Protocol):
    """A place in a stream. It is cheap to make, and becomes JSON only on demand."""

    def settle(self) -> None:
        """Declares that no earlier position will be asked for, so their records can go."""

    def dump(self) -> State: ...


class StoredPosition(NamedTuple):
    state: State

    def settle(self) -> None:
        pass

    def dump(self) -> State:
        return self.state


class NestedPosition(NamedTuple):
    """A node's own counters around the positions of the nodes that it reads."""

    fields: dict[str, Any]
    inner: tuple[Position, ...]

    def settle(self) -> None:
        for position in self.inner:
            position.settle()

    def dump(self) -> State:
        return {**self.fields, "inner": [position.dump() for position in self.inner]}
