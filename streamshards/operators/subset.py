"""The `subset` stage. It runs beside the source, so a dropped sample never reaches the workers."""

import dataclasses
import functools
import os
import re
import time
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..contracts.node import Chunks, Node, StreamContext, Wrapper, endless_or_unknown, opened
from ..contracts.position import State
from ..contracts.recipe import Recipe, Stage, before_decoding
from ..contracts.stats import Stats
from ..core.errors import BadData, ConfigError, bad_sample, check_names
from ..core.limits import Limits
from ..core.masking import mask, printable
from ..core.members import Need
from ..core.urls import as_path, local_path
from ..sidecars.names import SideNames
from ..transforms.records import Values
from ..transforms.tables.id_lists import HEX_ID, IdTable, table_of_collection, table_of_file

_MISSES_TO_WARN_OF = 100_000


def subset_of(ids: Any, field: str, exclude: bool, recipe: Recipe) -> "Subset":
    (field,) = check_names("field", [field])
    if isinstance(ids, str | os.PathLike):
        ids = os.path.expanduser(ids if isinstance(ids, str) else as_path(os.fspath(ids)))
        if (path := local_path(ids)) is not None and not os.path.isfile(path):
            raise ConfigError(f"there is no file {path}; for one id, pass a list")
    elif hasattr(ids, "to_pylist"):  # of pyarrow, where a null is no id
        rows = (ids[0] if getattr(ids, "num_columns", 0) == 1 else ids).to_pylist()
        ids = [each for each in rows if each is not None]
    elif isinstance(ids, bytes) or not isinstance(ids, Iterable):
        raise ConfigError(f"ids must be a collection or the path of a file, not {ids!r}")
    elif not isinstance(ids, np.ndarray):
        ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    return Subset(ids, field, exclude, recipe.limits, SideNames(recipe.urls))


@dataclass(frozen=True, repr=False, eq=False)
class Subset(Stage):
    name = "subset"
    per_sample = needs_samples = reads_tables = True
    ids: Any
    field: str
    exclude: bool
    limits: Limits = dataclasses.field(repr=False)
    names: SideNames = dataclasses.field(repr=False)

    def __repr__(self) -> str:
        return f"subset({self.shown}, field={self.field!r}, exclude={self.exclude})"

    @property
    def shown(self) -> str:
        return repr(mask(self.ids)) if isinstance(self.ids, str) else f"<{len(self.ids)} ids>"

    def description(self) -> str:
        """By the ids themselves, in whatever order and file they come."""
        ids = self.table().digest()
        return f"subset(<ids {ids}>, field={self.field!r}, exclude={self.exclude})"

    def table(self) -> IdTable:
        ids, field = self.ids, self.field
        try:
            table = (
                table_of_file(ids, field, self.limits)
                if isinstance(ids, str)
                else table_of_collection(ids)
            )
        except BadData as error:
            raise ConfigError(f"subset(): {error}") from None
        if table.example is None and not self.exclude:
            raise ConfigError(f"subset() would keep nothing: {self.shown} has no id, or is empty")
        return table

    def needs(self) -> tuple[Need, ...]:
        return () if self.field.startswith("__") else (Need((self.field, "json")),)

    def joined_to(self, before: list[Stage], recipe: Recipe) -> list[Stage]:
        return before_decoding(before, self, self.field)

    def node(self, upstream: Node, stats: Stats) -> Node:
        return SubsetNode(upstream, self, stats)


class SubsetNode(Wrapper):
    def __init__(self, upstream: Node, stage: Subset, stats: Stats) -> None:
        super().__init__(upstream)
        self._stage, self._has_matched = stage, False
        self._stats, self._label = stats.add_stage(stage.name), stage.label_in(stats)
        self._shards: dict[str, list[str]] = {}

    @functools.cached_property
    def _table(self) -> IdTable:
        return self._stage.table()

    def open(self, context: StreamContext, state: State) -> Chunks:
        stage, table, misses, missed = self._stage, self._table, 0, ""
        with opened(self.upstream, context, state) as chunks:
            for chunk in chunks:
                start = time.perf_counter()
                for item in (live := [each for each in chunk if each.value is not None]):
                    try:
                        text = self._id_of(item.value, item.key)
                    except BadData as error:
                        item.fail(bad_sample(item.url, item.key, stage.name, str(error)))
                        continue
                    if is_listed := text in table or self._is_paired(item.url, text):
                        self._has_matched = True
                    elif not self._has_matched:
                        misses, missed = misses + 1, text
                        if table.has_pairs:
                            missed = f"{stage.names.of(item.url)[-1]}, {text}"
                        if misses == _MISSES_TO_WARN_OF:
                            self._tell_of_no_match(misses, missed, is_sure=False)
                    if is_listed == stage.exclude:
                        item.value, item.removed_by = None, self._label
                self._stats.items += len(live)
                self._stats.seconds += time.perf_counter() - start
                yield chunk
        if misses and not self._has_matched and state is None and not context.filler:
            # Other ranks, or the shards that a job has done already, may have the matches.
            sees_all = context.readers == 1 and not context.by_shard
            self._tell_of_no_match(misses, missed, sees_all or self._cannot_match(missed))

    def length(self, context: StreamContext) -> float:
        return endless_or_unknown(self.upstream, context, "subset() drops samples")

    def _is_paired(self, url: str, text: str) -> bool:
        if not self._table.has_pairs:
            return False
        if url not in self._shards:
            self._shards[url] = self._table.shards_among(self._stage.names.of(url))
        return self._table.has_pair(self._shards[url], text)

    def _id_of(self, sample: Any, key: str | None) -> str:
        if self._stage.field == "__key__" and not (
            isinstance(sample, Mapping) and "__key__" in sample
        ):
            return str(key)
        return Values(sample, self._stage.limits).id_in(self._stage.field)

    def _cannot_match(self, text: str) -> bool:
        """Names and counters vary in length, and hashes do not."""
        example = self._table.example
        has_form = isinstance(example, int) or any(
            re.fullmatch(HEX_ID, str(x)) for x in (text, example)
        )
        return has_form and self._is_unlike(text)

    def _is_unlike(self, text: str) -> bool:
        if self._table.has_pairs:
            names = self._stage.names
            return not any(self._table.shards_among(names.of(url)) for url in names.urls)
        example = self._table.example
        if isinstance(example, int) or example is None:
            return example is not None and not text.isdecimal()
        return "/" not in example and len(text.replace("-", "")) != len(example.replace("-", ""))

    def _tell_of_no_match(self, count: int, text: str, is_sure: bool) -> None:
        stage = self._stage
        message = printable(
            f"subset(): none of {count:,} samples is in {stage.shown}. A sample's {stage.field} is "
            f"{text!r}, and one of the ids is {self._table.example!r}; field= says what to compare"
        )
        if is_sure and not stage.exclude:
            raise ConfigError(message)
        if not stage.exclude or self._is_unlike(text):
            warnings.warn(message, stacklevel=1)
