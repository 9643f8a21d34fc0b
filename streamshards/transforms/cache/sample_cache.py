"""The `cache` stage, which stands in for the stages before it."""

import dataclasses
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError, check_int, import_extra
from ...core.item import Chunk, Item
from ...core.operation import Operation
from ...core.recipe import Recipe
from ...core.transform import StageContext, Transform
from . import codec
from .store import Store


@dataclass(frozen=True, repr=False)
class Cache(Operation):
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

    def joined_to(self, before: list[Operation], recipe: Recipe) -> list[Operation]:
        inner = tuple(stage for stage in before if isinstance(stage, Transform))
        origin = recipe.origin.cache_identity()
        settings = ascii([self.version, origin, *(stage.settings() for stage in inner)])
        store = Store(Path(self.path), self.shards, self.readonly)
        return [Cached(inner, self.readonly, settings, store)]


@dataclass(frozen=True, repr=False)
class Cached(Transform):
    """An entry's key is a digest of the settings and of the sample as the source gave it.

    The entry also records the files behind it, and is stale once one of them has changed.
    """

    name = "cache"
    inner: tuple[Transform, ...]
    readonly: bool
    recipe: str
    store: Store = dataclasses.field(repr=False)

    @property
    def drops(self) -> bool:
        return any(stage.drops for stage in self.inner)

    @property
    def runs_user_code(self) -> bool:
        return any(stage.runs_user_code for stage in self.inner)

    @property
    def items_at_once(self) -> int:
        return max((stage.items_at_once for stage in self.inner), default=1)

    def files_read(self, item: Item) -> list[str]:
        manifest = [item.url] if item.line else []
        return manifest + [path for stage in self.inner for path in stage.files_read(item)]

    def settings(self) -> str:
        return self.recipe

    def run(self, items: Chunk, context: StageContext) -> None:
        misses: dict[Item, tuple[bytes, list[Any]]] = {}
        for item in items:
            try:
                key, stamps = self._key(item), [_stamp(path) for path in self.files_read(item)]
                entry = self.store.get(key, codec.decode)
                # A file that is gone cannot be read again, so what was made of it still stands.
                if entry and all(now in (then, None) for now, then in zip(stamps, entry["stamps"])):
                    item.value, item.url, item.key = entry["value"], entry["url"], entry["key"]
                else:
                    misses[item] = key, stamps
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

    def _key(self, item: Item) -> bytes:
        # A map-style dataset's request also holds the epoch, which must not cause a miss.
        given = codec.encode(item.value if isinstance(item.value, dict) else item.key)
        return hashlib.sha256(self.recipe.encode() + given).digest()


def _stamp(path: str) -> list[int] | None:
    try:
        details = os.stat(path)
    except (OSError, ValueError):
        return None
    return [details.st_size, details.st_mtime_ns]
