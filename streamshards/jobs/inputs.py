"""What `caption`, `score` and `preview` read: shards, manifests, loose images or a pipeline."""

import os
import re
from typing import Any

from ..api.pipeline import Pipeline
from ..api.starters import Spec, list_data, manifest, parquet, shards, source
from ..core.errors import ConfigError
from ..core.limits import DEFAULT_LIMITS
from ..core.members import has_turns
from ..core.urls import is_shard_name, is_table_name
from ..io.listing import walk
from ..sources.image_folder import ImageFolder
from ..sources.manifest.manifests import Manifest

_OF_SHARDS = {"split", "require", "retries", "timeout", "cache_dir", "cache_size", "limits"}
_OF_MANIFESTS = {"image_column", "key_column", "root", "allow_outside", "limits"}
_OF_TABLES = {"image_column", "key_column", "retries", "timeout", "limits"}
INPUT_OPTIONS = _OF_SHARDS | _OF_MANIFESTS
_MANIFEST = re.compile(r"(?i)\.(?:jsonl?|ndjson|csv|tsv)(?:\.(?:gz|bz2|xz|zst))?$")
_IMAGE_COLUMNS = ("image", "file_name", "filename", "image_path", "filepath", "path", "file")
_MEDIA_COLUMNS = ("image", "images", "video", "audio")


def pipeline_of(spec: Spec | Pipeline, options: dict[str, Any]) -> Pipeline:
    """`options` are among INPUT_OPTIONS, and are refused where they would have no effect."""
    if isinstance(spec, Pipeline):
        _refuse(options, set(), "a pipeline")
        if spec._recipe.is_batched:
            raise ConfigError("give the pipeline without batch(), and set batch_size")
        return spec
    entries: Any = [spec] if isinstance(spec, str | os.PathLike) else spec
    if isinstance(entries, list | tuple) and entries:
        paths = [os.fspath(each) for each in entries if isinstance(each, str | os.PathLike)]
        if len(paths) == len(entries) and all(map(is_manifest, paths)):
            _refuse(options, _OF_MANIFESTS, "a manifest")
            return _manifest(entries, **options)
        if len(entries) == len(paths) == 1 and (images := _loose_images(paths[0])):
            _refuse(options, set(), "a folder of images")
            return source(images)
    urls = list_data(spec, options.get("limits", DEFAULT_LIMITS))
    if is_table_name(urls[0]):
        _refuse(options, _OF_TABLES, "Parquet files")
        return _table(urls, **options)
    _refuse(options, _OF_SHARDS, "shards")
    return shards(urls, **options)


def urls_of(pipeline: Pipeline) -> list[str]:
    """Its shards, its manifests or its folder. `pipeline_of` takes each as it stands."""
    origin = pipeline._recipe.origin
    return list(origin.paths if isinstance(origin, Manifest) else origin.urls)


def is_manifest(path: str) -> bool:
    return bool(_MANIFEST.search(path)) and not path.startswith("pipe:") and not os.path.isdir(path)


def _loose_images(path: str) -> ImageFolder | None:
    """A folder that holds a tar means only its tars. Beside images, a table is their metadata."""
    path = os.path.expanduser(path)
    if not os.path.isdir(path) or any(map(is_shard_name, walk(path))):
        return None
    try:
        return ImageFolder(path)
    except ConfigError:
        return None


def _table(
    spec: Spec, image_column: str | None = None, key_column: str | None = None, **options: Any
) -> Pipeline:
    rows = parquet(spec, key=key_column, **options)
    return rows if image_column in (None, "image") else rows.rename(image=str(image_column))


def _manifest(
    spec: Spec, image_column: str | None = None, key_column: str | None = None, **options: Any
) -> Pipeline:
    if image_column is None:
        rows = manifest(spec, limits=options.get("limits", DEFAULT_LIMITS)).take(1)
        with rows.loader(rank=0, world_size=1, workers=0, on_error="skip") as loader:
            first = {name: cell for row in loader for name, cell in row.items()}
        columns = [name for name in first if not name.startswith("__")]
        found = [name for usual in _IMAGE_COLUMNS for name in columns if name.lower() == usual]
        if not found and has_turns(first):  # its rows differ in what they have
            return manifest(spec, key=key_column, files=_MEDIA_COLUMNS, **options)
        if not found and (others := [name for name in _MEDIA_COLUMNS if name in columns]):
            return manifest(spec, key=key_column, files=others, **options)
        if not found:
            raise ConfigError(
                f"the manifest has the columns {columns}; name the one that holds the images' "
                "paths with --image-column"
            )
        image_column = found[0]
    rows = manifest(spec, key=key_column, files=image_column, **options)
    return rows if image_column == "image" else rows.rename(image=image_column)


def _refuse(options: dict[str, Any], allowed: set[str], kind: str) -> None:
    if others := options.keys() - allowed:
        raise ConfigError(f"{', '.join(sorted(others))} cannot be set for {kind}")
