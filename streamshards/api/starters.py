"""The functions that start a pipeline."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch

from ..contracts.recipe import Recipe
from ..contracts.source import Source
from ..core.choices import Split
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
    split: Split = "first-dot",
    require: str | Sequence[str] = (),
    counts: CountsSpec = None,
    retries: int = Transport.retries,
    timeout: float = Transport.timeout,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Pipeline:
    """Starts a pipeline at tar files. Members that share a key make one sample.

    A shard that is cut or damaged raises `ss.ShardError`, and never passes for a short one.

    Args:
        spec: A path, folder, glob, brace range, URL or `pipe:` command, or a list of those.
        split: Where a member's name splits into key and field. For keys with dots, "last-dot".
        require: Members that every sample has, such as `["jpg;png", "txt"]`. A stream whose members
            are not sorted needs them, and a sample without them is bad.
        counts: For `len(loader)`: one number for all shards, a list, a mapping by name, or the path
            or URL of a `sizes.json`. By default, a `sizes.json` in or above a local shard's folder,
            or img2dataset's `NAME_stats.json`. A wrong count gives a warning, and loses nothing.
        retries: How often a broken read is tried again with no progress between.
        timeout: Seconds of silence that count as a broken read.
        cache_dir: A local folder that keeps a copy of each remote shard. Ranks may share it.
        cache_size: Its most bytes. The least recently used shards go first.
        limits: Ceilings on the sizes of what is read.

    Raises:
        ConfigError: A folder or a glob holds no shard.

    Examples:
        >>> sorted(next(iter(ss.shards("data/{00000..00003}.tar"))))
        ['__key__', '__url__', 'cls', 'jpg', 'txt']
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
    """Starts a pipeline at Parquet files (the `parquet` extra). Each row is a sample.

    A picture or sound column of Hugging Face datasets becomes bytes, and a list of them stays a
    list. Folders named like `label=cat/` give columns, as in pyarrow. `len(loader)` comes from the
    footers. A cell that Python cannot hold makes its row bad.

    Args:
        spec: As for `ss.shards`, but no pipes.
        columns: The only ones to read. Use the same when you resume.
        key: The column of `__key__`: by default `__key__` or `key`, else the row's number.
        retries: As for `ss.shards`.
        timeout: As for `ss.shards`.
        limits: As for `ss.shards`.

    Raises:
        ConfigError: A folder or a glob holds no such file.

    Examples:
        >>> summary = ss.export(ss.shards("data/"), "table/", format="parquet")
        >>> len(list(ss.parquet("table/", columns=["txt"])))
        8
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
    """Starts a pipeline at your own `ss.Source`, which is split, shuffled and resumed as tars are.

    Args:
        source: Its `parts()` is called here, once.

    Examples:
        >>> [sample["__key__"] for sample in ss.source(ss.ImageFolder("photos/"))]
        ['cat.jpg']
    """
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
    """Starts a pipeline at local JSON, JSON Lines, CSV or TSV files. Each row is a sample.

    They may be compressed. A manifest knows its length and shuffles completely, and a bad row is a
    bad sample that gives its file and line.

    Args:
        path: One file, or a list or glob of them.
        key: The column of `__key__`, by default the row's number.
        files: Columns that hold a path, or a list of paths, to be replaced by the files' bytes. A
            filter that comes first does not load the files that it does not look at.
        root: Where those paths start, by default at the manifest's folder.
        allow_outside: Lets them leave that folder, by `..` or by a link.
        limits: As for `ss.shards`.

    Raises:
        ConfigError: There is no such file, or no such `root`.

    Examples:
        >>> rows = ss.manifest("rows.jsonl", key="id", files="image").decode_image(16)
        >>> next(iter(rows))["image"].shape
        torch.Size([3, 16, 16])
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
    """Starts a pipeline at a map-style dataset or any iterable. Ranks take every n-th sample.

    A dataset's items are fetched by the workers, so if `__getitem__` is not safe in threads, pass
    `loader(processes=n)`. Its `set_epoch` and `set_seed` are called if it has them. A generator can
    be read for only one pass.

    Args:
        source: Gives dicts, TensorDicts, `(data, metadata)` pairs or other values.
        sampler: Owns the order and the split, and must give the same order again for an epoch. The
            loader's seed is added to that of a `DistributedSampler`, and seeds torch's others.
        presplit: Says that the source holds only this rank's samples.

    Raises:
        ConfigError: It is a path, an `ss.Source`, or neither a dataset nor an iterable.

    Examples:
        >>> list(ss.samples(range(4)).batch(2))
        [tensor([0, 1]), tensor([2, 3])]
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
    stop: Literal["all", "first"] = "all",
) -> Pipeline:
    """Blends pipelines by seeded draws. Either all are batched, or none.

    Args:
        pipelines: A list, or a dict by name. Named parts may have weight 0, and may come and go
            between two runs: each that stays goes on where it was.
        weights: Each item's chance of coming from each part, for as long as the part lasts. To keep
            them for a whole run, repeat each part or pass `loader(epoch_samples=...)`.
        stop: "all" gives every sample once, going on without the parts that have ended. "first"
            ends when one part does.

    Raises:
        ConfigError: The weights do not fit the parts, or a part has `to`.

    Examples:
        >>> parts = {"web": ss.shards("data/"), "chats": ss.shards("chats/")}
        >>> len(list(ss.mix(parts, weights={"web": 4, "chats": 1}).loader()))
        11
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
