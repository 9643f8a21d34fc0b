"""The saved form of a loader's position, and the checks before it is trusted."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..core.errors import StateError
from ..core.node import Node, StreamContext, difference
from ..core.position import FINISHED, Position, StoredPosition
from ..core.seeds import stable_hash
from ..core.traits import Identity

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
    progress: Progress, node: Node, context: StreamContext, data: list[Identity]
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
        "data": data,
        "order": 1 if context.first_order else 2,
    }
    return dict(json.loads(json.dumps(state)))  # shares nothing with the running loader


def load_state(
    saved: Any, node: Node, context: StreamContext, data: list[Identity]
) -> tuple[Progress, bool]:
    """From this rank's state, or from the states of all ranks of any layout.

    Also tells whether it goes on in the first release's order.
    """
    one = isinstance(saved, Mapping)
    states = [saved] if one else saved
    if not isinstance(states, Sequence) or isinstance(states, str | bytes) or not states:
        raise StateError("load_state_dict takes a state_dict(), or the list of those of all ranks")
    recipe = node.signature()
    for state in states:
        _check(state, context.seed, recipe)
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
    first_order = states[0].get("order", 1) == 1
    if size == context.world_size:
        mine = states[0 if one else context.rank]
        progress = _same_layout(mine)
    else:
        mine, progress = (
            states[0],
            _rescaled(states, node, replace(context, first_order=first_order)),
        )
    _check_data([Identity(*each) for each in mine.get("data", ())], data)
    progress.layout = context.rank, context.world_size
    return progress, first_order


def _check_data(saved: list[Identity], now: list[Identity]) -> None:
    for then, identity in zip(saved, now):
        if then.sure != identity.sure:
            raise StateError(
                "the shard list or the samples changed since the state was saved, so a resume "
                "would lose and repeat samples"
            )
        if then.likely != identity.likely:
            warnings.warn(
                "the shards' sizes or a dataset's content changed since the state was saved. If "
                "samples moved, this epoch loses some and repeats others",
                stacklevel=4,
            )


def _check(state: Any, seed: int, recipe: Any) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError("this is not the state of a streamshards loader")
    if state["version"] != FORMAT:
        raise StateError(
            f"the state has format version {state['version']!r}, and this release reads "
            f"{FORMAT}; upgrade streamshards"
        )
    if any(name not in state for name in _FIELDS) or _digest(state["position"]) != state["check"]:
        raise StateError("the state is damaged: it is not as state_dict() gave it")
    if state["seed"] != seed:
        raise StateError(f"the state was saved with seed={state['seed']}, not seed={seed}")
    if state["recipe"] != recipe:
        raise StateError(
            "the shard list or other source, or the stages that set the order, changed since the "
            f"state was saved: {difference(state['recipe'], recipe)}"
        )


def _by_rank(states: list[Any], size: int) -> list[Any]:
    by_rank: dict[int, Any] = {}
    for state in states:
        # The peers of a tensor-parallel replica give the same state.
        if state["world_size"] != size or by_rank.setdefault(state["rank"], state) != state:
            raise StateError("the states in the list are not from one checkpoint")
    if absent := [rank for rank in range(size) if rank not in by_rank]:
        raise StateError(
            f"the list of states is incomplete: it lacks ranks {absent[:32]} of {size}"
        )
    return [by_rank[rank] for rank in range(size)]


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
