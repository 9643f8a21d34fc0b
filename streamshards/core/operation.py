"""One link of a recipe."""

import dataclasses
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from .errors import ConfigError
from .members import Need
from .node import Node
from .stats import Stats

if TYPE_CHECKING:
    from .recipe import Recipe


@dataclass(frozen=True, repr=False)
class Operation:
    """Frozen settings. A `Transform` is fused with its neighbours, and any other has a node."""

    name: ClassVar[str]
    # What it gives for a sample does not depend on the other samples or on their order.
    per_sample: ClassVar[bool] = False
    splits_samples: ClassVar[bool] = False  # so no cache can stand in for it
    needs_samples: ClassVar[bool] = False  # so it cannot follow batching
    holds_items: ClassVar[bool] = False  # so `epoch_samples` counts what enters it
    regroups: ClassVar[bool] = False  # so a rescale deals its held items anew
    shuffles: ClassVar[bool] = False  # so the pipeline is taken to be for training
    makes_batches: ClassVar[bool] = False
    sets_length: ClassVar[bool] = False  # so it must come before epochs are cut

    def check_after(self, recipe: "Recipe") -> None:
        """Raises if it cannot follow the recipe."""
        if self.needs_samples and recipe.is_batched:
            raise ConfigError(f"{self.name}() works on samples, so it cannot follow batch()")

    def joined_to(self, before: list["Operation"], recipe: "Recipe") -> list["Operation"]:
        """What has to run for the operations `before` it, and for this one."""
        return [*before, self]

    def node(self, upstream: Node, stats: Stats) -> Node:
        raise NotImplementedError(f"{type(self).__name__} has no node, so it cannot run")

    def needs(self) -> tuple[Need, ...]:
        """The members that it looks for."""
        return ()

    def makes(self) -> tuple[str, ...] | None:
        """The fields that it adds. None if they are not known."""
        return ()

    @property
    def target(self) -> str | None:
        """The device on which it leaves its results."""
        return None

    @property
    def takes_rows(self) -> bool:
        """Whether only the default collate will look at the tensors that it is given."""
        return False

    def __repr__(self) -> str:
        shown = [
            f"{field.name}={_show(value)}"
            for field in dataclasses.fields(self)
            if field.repr and (value := getattr(self, field.name)) != field.default
        ]
        return f"{self.name}({', '.join(shown)})"


def _show(value: Any) -> str:
    if callable(value):
        # An address would make the text differ from run to run.
        text = getattr(value, "__qualname__", None) or " ".join(repr(value).split())
        return re.sub(" at 0x[0-9a-f]+", "", text)
    return repr(value)
