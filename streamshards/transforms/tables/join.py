"""The `join` stage: fields from one file a shard, by key."""

import copy
import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import BadData, ConfigError
from ...core.item import Item
from ...core.recipe import Recipe
from ...core.transform import StageContext, Transform
from ...io.locations import LocalLocation, StoreError, location_of
from .side_files import SideFiles


@dataclass(frozen=True, repr=False)
class Join(Transform):
    name = "join"
    needs_samples = True
    folder: str
    files: SideFiles = dataclasses.field(repr=False)

    def makes(self) -> None:
        return None

    def files_read(self, item: Item) -> list[str]:
        return list(map(str, self.files.paths(item.url)))

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        try:
            record = self.files.records(item.url, item.salt).get(item.key or "")
        except StoreError as error:  # no fault of the sample, so it must not be skipped
            raise ConfigError(str(error)) from None
        if not isinstance(record, dict):
            raise BadData(f"{self.files.name(item.url)} has no object for this key")
        for field, content in record.items():
            if not field.startswith("__"):
                value[field] = content if isinstance(content, str) else copy.deepcopy(content)
        return value


def join_of(recipe: Recipe, folder: str | os.PathLike[str]) -> Join:
    location = location_of(folder)
    if not location.is_dir():
        raise ConfigError(f"join() takes a folder of JSON or Parquet files, and {location} is none")
    urls = [url for origin in recipe.all_origins() for url in origin.urls]
    is_local = isinstance(location, LocalLocation)
    shown = str(Path(folder).expanduser() if is_local else location)
    return Join(shown, SideFiles(location, urls, recipe.limits))
