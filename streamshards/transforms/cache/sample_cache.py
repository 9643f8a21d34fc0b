"""The `cache` stage, which stands in for the stages before it."""

import dataclasses
import hashlib
import os
from dataclasses import dataclass
from typing import Any

from ...core.errors import check_int, import_extra
from ...core.item import Chunk, Item
from ...core.operation import Operation
from ...core.transform import StageContext, Transform
from . import codec
from .store import Store


@dataclass(frozen=True, repr=False)
class Cache(Operation):
    name = "cache"
    path: str
    shards: int = 32
    readonly: bool = False
    version: str | int | None = None

    def __post_init__(self) -> None:
        check_int("shards", self.shards)
        import_extra("lmdb", "cache")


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
