"""The functions that start a pipeline."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..contracts.recipe import Recipe
from ..contracts.source import Source
from ..core.errors import (
    ConfigError,
    check_choice,
    check_int,
    check_names,
    check_positive,
    import_extra,
)
from ..core.limits import DEFAULT_LIMITS, Limits
from ..core.members import Need
from ..core.urls import ShardUrl, is_table_name
from ..io.listing import Spec, list_data, list_shards, list_tables
from ..io.opening import Transport
from ..io.output.atomic import local_output
from ..io.remote.shard_cache import ShardCache
from ..operators.mix import Mix, part_names, part_weights
from ..sources.iterable import Iterated
from ..sources.manifest.manifests import Manifest, find_manifests
from ..sources.map_style import MapStyle
from ..sources.parquet import ParquetFiles
from ..sources.parts.counting import CountingSource
from ..sources.parts.reading import Parts
from ..sources.tar.counts import Counts, CountsSpec
from ..sources.tar.names import is_last_dot
from ..sources.tar.shards import Shards
from .dataset import Dataset
from .loader import Loader
from .pipeline import Pipeline

__all__ = [
    "ShardUrl",
    "Spec",
    "list_data",
    "list_shards",
    "manifest",
    "mix",
    "parquet",
    "samples",
    "shards",
    "source",
]


def shards(
    spec: Spec,
    *,
    split: str = "first-dot",
    require: str | Sequence[str] = (),
    counts: CountsSpec = None,
    retries: int = Transport.retries,
    timeout: float = Transport.timeout,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Pipeline:
    """Samples from tars, named by path, folder, glob, list, braces, `::`, URL or `pipe:`.

        ss.shards("data/{000..099}.tar", require=["jpg;png", "txt"])

    A shard that is cut or damaged raises; it never passes for a short one.
    """
    if cache_size is not None:
        check_int("cache_size", cache_size)
        if cache_dir is None:
            raise ConfigError("cache_size needs a cache_dir")
    cache = None if cache_dir is None else ShardCache(local_output(cache_dir), cache_size)
    tars = _tars(spec, split, require, counts, retries, timeout, cache, limits)
    return Pipeline(Recipe(Parts(tars)))


def parquet(
    spec: Spec,
    *,
    columns: str | Sequence[str] | None = None,
    key: str | None = None,
    retries: int = Transport.retries,
    timeout: float = Transport.timeout,
    limits: Limits = DEFAULT_LIMITS,
) -> Pipeline:
    """One sample for each row of Parquet files, local or remote, of which only `columns` are read.

        ss.parquet("hf://datasets/name/data/", columns=["image", "text"]).decode_image(224)

    `key` is the column of `__key__`: by default `__key__` or `key`, else the row's number.
    """
    import_extra("pyarrow.parquet", "parquet")
    files = ParquetFiles(
        urls=list_tables(spec, limits),
        columns=None if columns is None else check_names("columns", columns or None),
        key=None if key is None else check_names("key", [key])[0],
        transport=Transport(check_int("retries", retries, 0), check_positive("timeout", timeout)),
        limits=limits,
    )
    return Pipeline(Recipe(Parts(files)))


def shards_or_tables(spec: Spec, **options: Any) -> Pipeline:
    """For commands, which take either. `options` are those of `shards`."""
    urls = list_data(spec, options.get("limits", DEFAULT_LIMITS))
    if not is_table_name(urls[0]):
        return shards(urls, **options)
    shared = options.keys() & {"retries", "timeout", "limits"}
    return parquet(urls, **{name: options[name] for name in shared})


def shards_to_check(
    spec: Spec, *, split: str, require: Sequence[str], retries: int, timeout: float
) -> Pipeline:
    """As `shards_or_tables`, but all headers of a local tar are read first, whatever it costs."""
    if is_table_name((spec := list_data(spec))[0]):
        return parquet(spec, retries=retries, timeout=timeout)
    tars = _tars(spec, split, require, None, retries, timeout, None, DEFAULT_LIMITS)
    return Pipeline(Recipe(Parts(dataclasses.replace(tars, thorough=True))))


def _tars(
    spec: Spec,
    split: str,
    require: str | Sequence[str],
    counts: CountsSpec,
    retries: int,
    timeout: float,
    cache: ShardCache | None,
    limits: Limits,
) -> Shards:
    transport = Transport(
        check_int("retries", retries, 0), check_positive("timeout", timeout), cache
    )
    needs = tuple(
        Need(tuple(field.lstrip(".") for field in choices.lower().split(";")), by_hand=True)
        for choices in check_names("require", require or ())
    )
    urls = list_shards(spec, limits=limits)
    return Shards(
        urls=urls,
        last_dot=is_last_dot(split),
        require=needs,
        counts=Counts(counts, urls, transport),
        transport=transport,
        limits=limits,
    )


def source(source: Source) -> Pipeline:
    """Samples from your own `Source`, which is split, shuffled and resumed as tars are."""
    return Pipeline(Recipe(Parts(CountingSource(source))))


def manifest(
    path: Spec,
    *,
    key: str | None = None,
    files: str | Sequence[str] = (),
    root: str | os.PathLike[str] | None = None,
    allow_outside: bool = False,
    limits: Limits = DEFAULT_LIMITS,
) -> Pipeline:
    """One sample for each row of JSON, JSON Lines, CSV or TSV files, compressed or not.

        ss.manifest("rows.jsonl", key="id", files="image")

    The paths in the columns `files` are replaced by the files' bytes. They start from `root`,
    by default the manifest's folder, and may leave it only with `allow_outside`.
    """
    folder = None if root is None else os.path.expanduser(root)
    if folder is not None and not os.path.isdir(folder):
        raise ConfigError(f"root must be a folder, and {folder} is none")
    columns = check_names("files", files or ())
    paths = find_manifests(path, limits)
    return Pipeline(Recipe(Manifest(paths, key, columns, folder, allow_outside, limits)))


def samples(
    source: Any, *, sampler: Iterable[Any] | None = None, presplit: bool = False
) -> Pipeline:
    """Samples from a map-style dataset, fetched in the pool, or from any iterable.

    Ranks take every n-th sample, unless a `sampler` owns order and split, or `presplit` says
    that the source holds only this rank's samples.
    """
    if isinstance(source, str | bytes | os.PathLike):
        raise ConfigError("ss.samples takes a dataset; for a path use ss.shards or ss.manifest")
    if isinstance(source, Source):
        raise ConfigError("ss.samples takes a dataset; for a Source use ss.source")
    if isinstance(source, Pipeline | Loader | Dataset) and not presplit:
        raise ConfigError(
            "that splits itself among ranks: chain stages on it, or pass presplit=True"
        )
    streams = isinstance(source, torch.utils.data.IterableDataset | Iterator)
    sized = sampler is not None or (hasattr(source, "__len__") and not isinstance(source, Mapping))
    if hasattr(source, "__getitem__") and sized and not streams:
        if sampler is not None and (
            isinstance(sampler, Iterator) or not isinstance(sampler, Iterable)
        ):
            raise ConfigError("sampler must be an iterable of indices that can start again")
        return Pipeline(Recipe(MapStyle(source, sampler, presplit)))
    if sampler is not None or isinstance(source, Mapping) or not isinstance(source, Iterable):
        wanted = (
            "an iterable of samples" if sampler is None else "a map-style dataset with a sampler"
        )
        raise ConfigError(f"ss.samples takes {wanted}, not {type(source).__name__}")
    return Pipeline(Recipe(Iterated(source, presplit)))


def mix(
    pipelines: Sequence[Pipeline] | Mapping[str, Pipeline],
    *,
    weights: Sequence[float] | Mapping[str, float] | None = None,
    stop: str = "all",
) -> Pipeline:
    """A seeded blend, in which `weights` are each item's chances of coming from each part.

    `stop="all"` gives every sample once, going on without the parts that have ended.
    `stop="first"` ends when one part does. Parts that are named in a dict may have weight 0, and
    may come and go between two runs: each that stays goes on where it was.
    """
    names = part_names(pipelines) if isinstance(pipelines, Mapping) else ()
    parts = [pipelines[name] for name in names] if isinstance(pipelines, Mapping) else pipelines
    if not isinstance(parts, list | tuple) or {isinstance(x, Pipeline) for x in parts} != {True}:
        raise ConfigError("mix takes a list or a dict of one or more pipelines")
    shares = part_weights(names, len(parts), weights)
    check_choice("stop", stop, "all", "first")
    recipes = tuple(part._recipe for part in parts)
    if any(recipe.targets for recipe in recipes):
        raise ConfigError("move to a device after the mix, not in its parts")
    if len({recipe.is_batched for recipe in recipes}) > 1:
        raise ConfigError("either all parts of a mix are batched, or none")
    return Pipeline(Recipe(Mix(branches=recipes, weights=shares, stop=stop, names=names)))
