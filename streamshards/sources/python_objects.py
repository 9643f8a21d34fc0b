"""What the sources that are Python objects have in common."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ..contracts.item import Item
from ..core.errors import StateError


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


def pick_steps(items: Iterator[Item], steps: Sequence[int]) -> list[Item]:
    """Fetches from a source that can only start again, whose addresses count its items."""
    wanted = set(steps)
    found = {
        item.address: item for item in itertools.islice(items, max(steps)) if item.address in wanted
    }
    if len(found) < len(wanted):
        raise StateError("the source has fewer samples than when the state was saved")
    return [found[step] for step in steps]
