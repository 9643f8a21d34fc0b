"""The saved form of a loader's position, and the checks before it is trusted."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..contracts.node import Node, StreamContext
from ..contracts.position import FINISHED, Position, State, StoredPosition
from ..core.digests import Identity
from ..core.errors import StateError
from ..core.seeds import stable_hash
from .state_comparison import Mismatch, Severity, StateComparison

FORMAT = 1
_FIELDS = ("rank", "world_size", "seed", "epoch", "recipe", "position", "counts", "deal", "check")


@dataclass
class LaneProgress:
    """What a lane has delivered of an epoch. `deal` names the rescale that it descends from."""

    position: Position = field(default=StoredPosition(None))
    seen: int = 0
    skipped: int = 0
    padded: int = 0
    steps: int = 0  # the padded ones too
    deal: str | None = None


class Progress:
    """Of this rank's lanes, by their place among them. Without `lanes` there is one."""

    def __init__(self, epoch: int, lanes: Iterable[LaneProgress] = ()) -> None:
        self.epoch = epoch
        self.lanes = defaultdict(LaneProgress, enumerate(lanes))
        self.restored = False
        self.layout: tuple[int, int] | None = None  # the rank and world size of the positions


def dump_state(
    progress: Progress,
    node: Node,
    contexts: Sequence[StreamContext],
    data: Mapping[str, Identity],
    with_lanes: bool,
) -> dict[str, Any]:
    """Each lane's state is that of a rank, so either loads as the other."""
    first = contexts[0]
    head = {"version": FORMAT, "rank": first.rank, "seed": first.seed, "epoch": progress.epoch}
    shared = {
        "world_size": first.world_size,
        "recipe": node.signature(),
        "data": {label: _without_blanks(each._asdict()) for label, each in data.items()},
        "first_epoch": first.first_epoch,
        "order": 1 if first.first_order else 2,
    }
    lanes = [
        head | shared | {"rank": context.rank} | _dumped(progress.lanes[place])
        for place, context in enumerate(contexts)
    ]
    state = head | {"world_size": first.world_size // len(lanes), "lanes": lanes}
    # Through JSON, so that it shares nothing with the running loader.
    return dict(json.loads(json.dumps(state if with_lanes else lanes[0])))


def _dumped(lane: LaneProgress) -> dict[str, Any]:
    position = lane.position.dump()
    return {
        "position": position,
        "counts": [lane.seen, lane.skipped, lane.padded],
        "steps": lane.steps,
        "deal": lane.deal,
        "check": _digest(position),
    }


def _without_blanks(fields: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in fields.items() if value}


def load_state(
    saved: Any,
    node: Node,
    contexts: Sequence[StreamContext],
    data: Mapping[str, Identity],
    moved: bool,
) -> tuple[Progress, StreamContext]:
    """From this rank's state, or from the states of all ranks of any layout.

    The context comes back with the `first_order` and the `first_epoch` of the state.
    """
    states = _lane_states(saved, contexts)
    same_lanes = states[0]["world_size"] == contexts[0].world_size
    by_lane = {state["rank"]: state for state in states}
    own = [by_lane[context.rank] for context in contexts] if same_lanes else states[:1]
    mine = min(own, key=lambda state: state["epoch"])
    order = {"first_order": mine.get("order", 1) == 1, "first_epoch": mine.get("first_epoch", 0)}
    if _has_other_data(mine, states, node.signature(), data, moved):
        order = {"first_order": False, "first_epoch": mine["epoch"]}
        progress = Progress(mine["epoch"])
    elif same_lanes:
        progress = _same_lanes(own)
    else:
        progress = _rescaled(states, node, [replace(context, **order) for context in contexts])
    progress.restored = True
    return progress, replace(contexts[0], **order)


def _lane_states(saved: Any, contexts: Sequence[StreamContext]) -> list[Any]:
    """Those of this rank's lanes, or of all the lanes that there were."""
    one, first = isinstance(saved, Mapping), contexts[0]
    given = [saved] if one else saved
    if not isinstance(given, Sequence) or isinstance(given, str | bytes) or not given:
        raise StateError("load_state_dict takes a state_dict(), or the list of those of all ranks")
    states: list[Any] = []
    for state in given:
        lanes = state.get("lanes") if isinstance(state, Mapping) else None
        states += lanes if lanes and isinstance(lanes, Sequence) else [state]
    for state in states:
        _check(state, first.seed)
    states = list(json.loads(json.dumps([dict(state) for state in states])))
    size, places = states[0]["world_size"], [(each["rank"], each["world_size"]) for each in states]
    if not one or len(states) == size:
        return _by_rank(states, size)
    if places != [(context.rank, context.world_size) for context in contexts]:
        then = _who(states[0]["rank"], size, len(states))
        now = _who(first.rank, first.world_size, len(contexts))
        raise StateError(
            f"the state is that of {then}, and this is {now}; pass the list of all ranks' states"
        )
    return states


def _who(rank: int, all_lanes: int, own_lanes: int) -> str:
    lanes = f" with lanes={all_lanes}" if own_lanes > 1 else ""
    return f"rank {rank} of {all_lanes // own_lanes}{lanes}"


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


def _same_lanes(states: list[Any]) -> Progress:
    epoch, positions = _in_one_epoch(states)
    deal = next(state["deal"] for state in states if state["epoch"] == epoch)
    most = max(state.get("steps", 0) for state in states)
    lanes = []
    for state, position in zip(states, positions):
        seen, skipped, padded = state["counts"]
        steps = state.get("steps", 0) if state["epoch"] == epoch else most
        lanes.append(LaneProgress(StoredPosition(position), seen, skipped, padded, steps, deal))
    return Progress(epoch, lanes)


def _rescaled(states: list[Any], node: Node, contexts: Sequence[StreamContext]) -> Progress:
    epoch, positions = _in_one_epoch(states)
    if all(position is None for position in positions):
        return Progress(epoch)
    rests = (node.rescale(positions, replace(context, epoch=epoch)) for context in contexts)
    deal = _digest(positions)
    return Progress(epoch, (LaneProgress(StoredPosition(rest), deal=deal) for rest in rests))


def _in_one_epoch(states: list[Any]) -> tuple[int, list[State]]:
    """The earliest epoch of the states, and their positions in it."""
    epoch = min(state["epoch"] for state in states)
    current = [state for state in states if state["epoch"] == epoch]
    # With even="off" some ranks may have finished the epoch, but none may be into the next.
    finished = [state for state in states if state["epoch"] != epoch]
    if len({state["deal"] for state in current}) > 1 or any(
        state["epoch"] != epoch + 1 or state["counts"][0] for state in finished
    ):
        raise StateError("the states in the list are not from one checkpoint, or not of one epoch")
    return epoch, [
        each["position"] or (None if each["epoch"] == epoch else FINISHED) for each in states
    ]


def _digest(position: Any) -> str:
    return f"{stable_hash(json.dumps(position, sort_keys=True)):016x}"
