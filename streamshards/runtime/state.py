"""The saved form of a loader's position, and the checks before it is trusted."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..contracts.node import Node, StreamContext
from ..contracts.position import FINISHED, Position, StoredPosition
from ..core.digests import Identity
from ..core.errors import StateError
from ..core.seeds import stable_hash
from .state_comparison import Mismatch, Severity, StateComparison

FORMAT = 1
_FIELDS = ("rank", "world_size", "seed", "epoch", "recipe", "position", "counts", "deal", "check")


@dataclass
class Progress:
    """What has been delivered of an epoch. `deal` names the rescale that it descends from."""

    epoch: int
    position: Position = field(default=StoredPosition(None))
    seen: int = 0
    skipped: int = 0
    padded: int = 0
    deal: str | None = None
    restored: bool = False
    layout: tuple[int, int] | None = None  # the rank and world size that `position` is of


def dump_state(
    progress: Progress, node: Node, context: StreamContext, data: Mapping[str, Identity]
) -> dict[str, Any]:
    position = progress.position.dump()
    state = {
        "version": FORMAT,
        "rank": context.rank,
        "world_size": context.world_size,
        "seed": context.seed,
        "epoch": progress.epoch,
        "recipe": node.signature(),
        "position": position,
        "counts": [progress.seen, progress.skipped, progress.padded],
        "deal": progress.deal,
        "check": _digest(position),
        "data": {label: _without_blanks(each._asdict()) for label, each in data.items()},
        "first_epoch": context.first_epoch,
        "order": 1 if context.first_order else 2,
    }
    return dict(json.loads(json.dumps(state)))  # shares nothing with the running loader


def _without_blanks(fields: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in fields.items() if value}


def load_state(
    saved: Any, node: Node, context: StreamContext, data: Mapping[str, Identity], moved: bool
) -> tuple[Progress, StreamContext]:
    """From this rank's state, or from the states of all ranks of any layout.

    The context comes back with the `first_order` and the `first_epoch` of the state.
    """
    one = isinstance(saved, Mapping)
    states = [saved] if one else saved
    if not isinstance(states, Sequence) or isinstance(states, str | bytes) or not states:
        raise StateError("load_state_dict takes a state_dict(), or the list of those of all ranks")
    for state in states:
        _check(state, context.seed)
    states = json.loads(json.dumps([dict(state) for state in states]))
    size = states[0]["world_size"]
    if one and size > 1:
        if (saved["rank"], size) != (context.rank, context.world_size):
            raise StateError(
                f"the state is that of rank {saved['rank']} of {size}, and this is rank "
                f"{context.rank} of {context.world_size}; pass the list of all ranks' states"
            )
    else:
        states = _by_rank(states, size)
    same_layout = size == context.world_size
    mine = states[context.rank if same_layout and not one else 0]
    first_order, first_epoch = mine.get("order", 1) == 1, mine.get("first_epoch", 0)
    context = replace(context, first_order=first_order, first_epoch=first_epoch)
    if _has_other_data(mine, states, node.signature(), data, moved):
        context = replace(context, first_order=False, first_epoch=mine["epoch"])
        progress = Progress(mine["epoch"], restored=True)
    else:
        progress = _same_layout(mine) if same_layout else _rescaled(states, node, context)
    progress.layout = context.rank, context.world_size
    return progress, context


def _has_other_data(
    mine: Any, states: list[Any], recipe: Any, data: Mapping[str, Identity], moved: bool
) -> bool:
    """Raises unless the state fits, or the data changed between two epochs."""
    mismatches: dict[Mismatch, None] = {}
    for state in (mine, *states):
        # Only a list of shards is the same on all ranks.
        found = {label: Identity(**each) for label, each in state.get("data", {}).items()}
        saved = {label: each for label, each in found.items() if state is mine or each.shards}
        mismatches |= dict.fromkeys(
            StateComparison(saved, data, moved).mismatches(state["recipe"], recipe)
        )
    begun = any(state["counts"][0] or state["deal"] for state in states)
    between = not begun and 0 < mine["epoch"] == min(state["epoch"] for state in states)
    changes = [each.text for each in mismatches if each.severity is Severity.DATA]
    for severity, text in mismatches:
        if severity is Severity.RECIPE:
            raise StateError(text)
    if changes and not between:
        raise StateError(
            f"{changes[0]}. With other data, a resume would lose and repeat samples, so only a "
            "state from between two epochs accepts it"
        )
    goes_on = any(state["position"] for state in states)  # as under `epoch_samples`
    for severity, text in mismatches:
        if severity is Severity.NOTE or (severity is Severity.DOUBT and goes_on and not changes):
            warnings.warn(text, stacklevel=4)
    if changes and goes_on:
        warnings.warn(f"{changes[0]}. So a new pass over all the data begins", stacklevel=4)
    return bool(changes)


def _check(state: Any, seed: int) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError("this is not the state of a streamshards loader")
    if state["version"] != FORMAT:
        raise StateError(
            f"the state has format version {state['version']!r}, and this release reads "
            f"{FORMAT}; upgrade streamshards"
        )
    whole = all(name in state for name in _FIELDS) and isinstance(state["recipe"], Mapping)
    if not whole or _digest(state["position"]) != state["check"]:
        raise StateError("the state is damaged: it is not as state_dict() gave it")
    if state["seed"] != seed:
        raise StateError(f"the state was saved with seed={state['seed']}, not seed={seed}")


def _by_rank(states: list[Any], size: int) -> list[Any]:
    by_rank: dict[int, Any] = {}
    for state in states:
        # The peers of a tensor-parallel replica give the same state.
        if state["world_size"] != size or _place(
            by_rank.setdefault(state["rank"], state)
        ) != _place(state):
            raise StateError("the states in the list are not from one checkpoint")
    if absent := [rank for rank in range(size) if rank not in by_rank]:
        raise StateError(
            f"the list of states is incomplete: it lacks ranks {absent[:32]} of {size}"
        )
    return [by_rank[rank] for rank in range(size)]


def _place(state: Any) -> Any:
    """All but where the data lies, which may differ from machine to machine."""
    return {**state, "data": None}


def _same_layout(state: Any) -> Progress:
    seen, skipped, padded = state["counts"]
    position = StoredPosition(state["position"])
    return Progress(state["epoch"], position, seen, skipped, padded, state["deal"], restored=True)


def _rescaled(states: list[Any], node: Node, context: StreamContext) -> Progress:
    epoch = min(state["epoch"] for state in states)
    current = [state for state in states if state["epoch"] == epoch]
    # With even="off" some ranks may have finished the epoch, but none may be into the next.
    finished = [state for state in states if state["epoch"] != epoch]
    if len({state["deal"] for state in current}) > 1 or any(
        state["epoch"] != epoch + 1 or state["counts"][0] for state in finished
    ):
        raise StateError("the states in the list are not from one checkpoint, or not of one epoch")
    positions = [
        each["position"] or (None if each["epoch"] == epoch else FINISHED) for each in states
    ]
    if all(position is None for position in positions):
        return Progress(epoch, restored=True)
    position = node.rescale(positions, replace(context, epoch=epoch))
    return Progress(epoch, StoredPosition(position), deal=_digest(positions), restored=True)


def _digest(position: Any) -> str:
    return f"{stable_hash(json.dumps(position, sort_keys=True)):016x}"
