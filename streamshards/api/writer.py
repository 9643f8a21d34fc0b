"""Writes samples as shards."""

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..core.choices import Split
from ..core.errors import ConfigError, SampleError, check_int, describe
from ..core.urls import is_shard_name
from ..io.output.atomic import atomic_file, local_output, write_json
from ..sources.tar.counts import SIZES_FILE
from ..sources.tar.names import is_last_dot, split_name
from ..transforms.encoding import members_of
from .pipeline import Pipeline


def write(
    samples: Iterable[Mapping[str, Any]],
    out: str | os.PathLike[str],
    *,
    shard_samples: int = 10_000,
    shard_bytes: int = 1 << 30,
    split: Split = "first-dot",
) -> list[str]:
    """Writes `out/00000.tar`, ... and `out/sizes.json`, and returns the shards' paths.

    The same samples give the same bytes, and a shard appears only when it is whole. It runs in one
    process and cannot resume; for a large copy of other shards, use `ss.export`.

    Args:
        samples: Dicts with a `__key__`. Bytes are stored as they are, and other values are encoded
            by their extension, as `decode` reads them. Tensors may be `npy`, `pt` or pictures, and
            dicts of them `npz` or `safetensors`. A pipeline is written whole, on any rank.
        out: A local folder.
        shard_samples: A shard closes at so many samples.
        shard_bytes: A shard closes once it has so many bytes.
        split: For keys with dots, pass "last-dot" here and when reading.

    Raises:
        ConfigError: The folder holds shards already.
        StreamShardsError: A key comes twice in a shard, or would not be read back.

    Examples:
        >>> rows = ({"__key__": f"{n:06d}", "txt": f"row {n}"} for n in range(25))
        >>> ss.write(rows, "written/", shard_samples=10)
        ['written/00000.tar', 'written/00001.tar', 'written/00002.tar']
    """
    from webdataset import TarWriter  # slow to import, and only writing needs it

    check_int("shard_samples", shard_samples)
    check_int("shard_bytes", shard_bytes)
    last_dot = is_last_dot(split)
    folder = local_output(out)
    if folder.is_dir() and any(is_shard_name(path.name) for path in folder.iterdir()):
        raise ConfigError(f"{folder} holds shards already; remove them or name another folder")
    sizes: dict[str, int] = {}
    remaining = _all_of(samples) if isinstance(samples, Pipeline) else iter(samples)
    for first in remaining:
        path = folder / f"{len(sizes):05d}.tar"
        keys: set[str] = set()
        with (
            atomic_file(path) as file,
            TarWriter(file, encoder=False, keep_meta=True, mtime=0, format="PAX_FORMAT") as tar,
        ):
            size = 0
            for sample in itertools.chain([first], remaining):
                size += tar.write(_encode_sample(sample, keys, last_dot, path))
                if len(keys) >= shard_samples or size >= shard_bytes:
                    break
        sizes[path.name] = len(keys)
    if not sizes:
        raise ConfigError("there is no sample to write")
    write_json(folder / SIZES_FILE, sizes)
    return [str(folder / name) for name in sizes]


def _all_of(pipeline: Pipeline) -> Iterator[Any]:
    if (ranks := pipeline.loader().world_size) > 1:
        warnings.warn(
            f"this is one of {ranks} ranks, but ss.write writes all of a pipeline; for this "
            "rank's share only, give it pipeline.loader()",
            stacklevel=3,
        )
    with pipeline.loader(rank=0, world_size=1) as loader:
        yield from loader


def _encode_sample(
    sample: Mapping[str, Any], keys: set[str], last_dot: bool, path: Path
) -> dict[str, Any]:
    def refuse(reason: str) -> SampleError:
        return SampleError(str(path), key, "write", reason, "The shards before this one are whole.")

    key = sample.get("__key__") if isinstance(sample, Mapping) else None
    if not isinstance(key, str):
        key = None
        raise refuse("each sample must be a dict with a string in '__key__'")
    if key in keys:
        raise refuse("the key comes twice")
    if key.startswith("/") or ".." in key.split("/") or "\0" in key:
        raise refuse("a key must be a relative path with no '..'")
    try:
        members = members_of(sample)
    except Exception as error:
        raise refuse(f"a field cannot be encoded: {describe(error)}") from error
    if not members or len({field.lower() for field in members}) < len(members):
        raise refuse("it needs at least one field, and no two that differ only in case")
    for field in members:
        if split_name(f"{key}.{field}", last_dot) != (key, field.lower()):
            hint = '; for keys with dots use split="last-dot"' if "." in key else ""
            raise refuse(f"the member '{key}.{field}' would not be read back under this key{hint}")
    keys.add(key)
    return {"__key__": key, **members}
