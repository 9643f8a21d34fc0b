"""The `cache` stage, which stands in for the stages before it."""

import dataclasses
import hashlib
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...contracts.item import Chunk, Item
from ...contracts.recipe import Recipe, Stage
from ...contracts.transform import StageContext, Transform
from ...core.digests import digest_of, settings_of
from ...core.errors import ConfigError, check_int, import_extra
from ...sources.map_style import Request
from . import codec
from .store import Store


@dataclass(frozen=True, repr=False)
class Cache(Stage):
    name = "cache"
    per_sample = True
    path: str
    shards: int = 32
    readonly: bool = False
    version: str | int | None = None

    def __post_init__(self) -> None:
        check_int("shards", self.shards)
        import_extra("lmdb", "cache")

    def check_after(self, recipe: Recipe) -> None:
        if recipe.origin.branches:
            raise ConfigError("put cache() on each part of the mix")
        for stage in recipe.stages:
            if not stage.per_sample or stage.splits_samples:
                raise ConfigError(f"cache() keeps samples, so put it before {stage.name}()")
            if isinstance(stage, Transform) and stage.is_random:
                why = "is random, and would give one draw for ever"
                raise ConfigError(f"put cache() before {stage.name}(), which {why}")
            if stage.target:
                raise ConfigError(f"put cache() before {stage.name}(), which uses a device")

    def joined_to(self, before: list[Stage], recipe: Recipe) -> list[Stage]:
        # It stands in for the transforms since the last stage that has a node of its own.
        ends = [n for n, stage in enumerate(before, 1) if not isinstance(stage, Transform)]
        kept = before[: max(ends, default=0)]
        inner = tuple(stage for stage in before[len(kept) :] if isinstance(stage, Transform))
        shown = [text for stage in inner if (text := stage.settings())]
        if looks_random := re.search(r"\bRand(?:om)?[A-Z]\w*|\bColorJitter", " ".join(shown)):
            warnings.warn(
                f"cache() would keep one draw of {looks_random[0]} for ever; put that after it",
                stacklevel=1,
            )
        origin, unshown = recipe.origin.cache_identity()
        carried = [settings for stage in inner for settings in _carried_by(stage)]
        hidden = unshown + [digest for digest, _ in carried]
        plain = ascii([self.version, origin, *shown])
        # Entries of the first release have only the plain text, which is enough if it tells all.
        trusted = hidden and not recipe.origin.presplit and all(tells for _, tells in carried)
        recipes = (plain + digest_of(hidden), *[plain] * bool(trusted)) if hidden else (plain,)
        return [
            *kept,
            Cached(
                inner, self.readonly, recipes, Store(Path(self.path), self.shards, self.readonly)
            ),
        ]


def _carried_by(stage: Transform) -> Iterator[tuple[str, bool]]:
    """For each of its functions that has settings: their digest, and whether `repr` shows them."""
    for field in dataclasses.fields(stage):
        if field.repr and callable(function := getattr(stage, field.name)):
            own_repr = not hasattr(function, "__qualname__") and " object at 0x" not in repr(
                function
            )
            if settings := settings_of(function):
                yield digest_of(settings), own_repr


@dataclass(frozen=True, repr=False)
class Cached(Transform):
    """An entry's key is a digest of the settings and of the sample as the source gave it.

    The entry also records the files behind it, and is stale once one of them has changed.
    """

    name = "cache"
    inner: tuple[Transform, ...]
    readonly: bool
    recipes: tuple[str, ...]  # entries are written under the first, and found under any
    store: Store = dataclasses.field(repr=False)

    @property
    def drops(self) -> bool:
        return any(stage.drops for stage in self.inner)

    @property
    def label(self) -> str:
        """An entry does not tell which stage dropped its sample."""
        dropping = [stage for stage in self.inner if stage.drops]
        likely = [stage for stage in dropping if stage.name != "map"] or dropping
        return " or ".join(stage.label for stage in likely)

    @property
    def runs_user_code(self) -> bool:
        return any(stage.runs_user_code for stage in self.inner)

    @property
    def items_at_once(self) -> int:
        return max((stage.items_at_once for stage in self.inner), default=1)

    def forgotten(self, items: Chunk) -> int:
        return max((stage.forgotten(items) for stage in self.inner), default=0)

    def files_read(self, item: Item) -> list[str]:
        manifest = [item.url] if item.line else []
        return manifest + [path for stage in self.inner for path in stage.files_read(item)]

    def settings(self) -> str:
        return self.recipes[0]

    def run(self, items: Chunk, context: StageContext) -> None:
        misses: dict[Item, tuple[bytes, list[Any]]] = {}
        for item in items:
            try:
                keys, stamps = self._keys(item), [_stamp(path) for path in self.files_read(item)]
                entry = next(
                    filter(None, (self.store.get(key, codec.decode) for key in keys)), None
                )
                # A file that is gone cannot be read again, so what was made of it still stands.
                if entry and all(now in (then, None) for now, then in zip(stamps, entry["stamps"])):
                    item.value, item.url, item.key = entry["value"], entry["url"], entry["key"]
                else:
                    misses[item] = keys[0], stamps
            except Exception as error:
                self.blame(item, error, context)
        for stage in self.inner:
            stage.run([item for item in misses if item.value is not None], context)
        for item, (key, stamps) in misses.items():
            if not item.error and not self.readonly:
                entry = {"value": item.value, "url": item.url, "key": item.key, "stamps": stamps}
                try:
                    self.store.put(key, codec.encode(entry))
                except Exception as error:
                    self.blame(item, error, context)

    def _keys(self, item: Item) -> list[bytes]:
        given = item.value
        if isinstance(given, Request):  # whose epoch must not cause a miss
            given = item.key if given.owner is None else [given.owner, item.key]
        elif not isinstance(given, dict):
            given = [digest_of(settings_of(given)), item.key]
        encoded = codec.encode(given)
        return [hashlib.sha256(recipe.encode() + encoded).digest() for recipe in self.recipes]


def _stamp(path: str) -> list[int] | None:
    try:
        details = os.stat(path)
    except (OSError, ValueError):
        return None
    return [details.st_size, details.st_mtime_ns]
