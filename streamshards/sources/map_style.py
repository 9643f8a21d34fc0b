"""Sources whose items can be had by number, and the map-style dataset among them."""

from typing import Any, NamedTuple, Protocol

from ..core.item import Item


class Indexed(Protocol):
    def __len__(self) -> int: ...

    def item(self, index: int, seed: int, epoch: int) -> Item:
        """Quick: whatever is slow is left to a stage, which runs in the pool."""

    def fingerprint(self) -> str: ...


class Request(NamedTuple):
    """Which item of a map-style dataset to fetch. It carries the epoch into child processes."""

    place: Any
    seed: int
    epoch: int


class MapStyle:
    def __init__(self, dataset: Any, sampler: Any, presplit: bool) -> None:
        self.dataset, self.sampler, self.presplit = dataset, sampler, presplit
        self.name = f"<{type(dataset).__name__}>"

    def __repr__(self) -> str:
        sampler = "" if self.sampler is None else f", sampler=<{type(self.sampler).__name__}>"
        return f"samples({self.name}{sampler})"

    def __len__(self) -> int:
        return len(self.dataset)

    def item(self, index: Any, seed: int, epoch: int) -> Item:
        key = str(index.tolist() if hasattr(index, "tolist") else index)
        return Item(Request(index, seed, epoch), self.name, key, 0, None)

    def fingerprint(self) -> str:
        return f"{self.name} of {len(self) if hasattr(self.dataset, '__len__') else 'unknown'}"


def announce(target: Any, seed: int, epoch: int) -> None:
    for method, value in (("set_seed", seed), ("set_epoch", epoch)):
        if callable(getattr(target, method, None)):
            getattr(target, method)(value)


def as_sample(value: Any, item: Item) -> Any:
    """Copies a dict, since stages change samples in place. It and its item share an identity."""
    if not isinstance(value, dict):
        return value
    sample = {"__key__": item.key, "__url__": item.url, **value}
    item.key, item.url = str(sample["__key__"]), str(sample["__url__"])
    return sample
