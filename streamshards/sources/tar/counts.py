"""How many samples each shard is said to hold. Counts serve `len()` and nothing else."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ...core.concurrency import CancelScope
from ...core.errors import BadData, ConfigError, check_int, describe
from ...core.limits import DEFAULT_LIMITS
from ...core.masking import mask
from ...core.urls import local_path, name_parts
from ...io.opening import Transport
from ...io.text import parse_json, read_whole

CountsSpec: TypeAlias = int | Sequence[int] | Mapping[str, int] | str | os.PathLike[str] | None
SIZES_FILE = "sizes.json"


class Counts:
    """From `counts=`, else from the files beside local shards, read when first asked for."""

    def __init__(self, spec: CountsSpec, urls: Sequence[str], transport: Transport) -> None:
        self._spec, self._urls, self._transport = spec, urls, transport
        self._tables: dict[object, dict[str, int]] = {}
        if isinstance(spec, Mapping):
            self._tables[None] = _table(spec, "counts=")
        elif isinstance(spec, Sequence) and not isinstance(spec, str):
            self._spec = [check_int("each of counts", count, 0) for count in spec]
            if len(spec) != len(urls):
                raise ConfigError(f"counts has {len(spec)} entries for {len(urls)} shards")
        elif spec is not None and not isinstance(spec, str | os.PathLike):
            self._spec = check_int("counts", spec, 0)
        self.in_use = spec is not None

    def of(self, number: int) -> int | None:
        spec, url = self._spec, self._urls[number]
        self.in_use = True
        if isinstance(spec, int):
            return spec
        if isinstance(spec, list):
            return int(spec[number])
        if spec is None:
            return self._beside(url)
        if isinstance(spec, str | os.PathLike) and None not in self._tables:
            self._tables[None] = _table(self._read(os.fspath(spec)), os.fspath(spec))
        parts = name_parts(url)
        names = ("/".join(parts[start:]) for start in range(len(parts)))
        return next(
            (self._tables[None][name] for name in names if name in self._tables[None]), None
        )

    def _beside(self, url: str) -> int | None:
        path = local_path(url)
        if path is None:
            return None
        shard = Path(os.path.abspath(path))
        parts = name_parts(str(shard))
        for depth, folder in enumerate(shard.parents, 1):
            if folder not in self._tables:
                sizes = str(folder / SIZES_FILE)
                found = os.path.isfile(sizes)
                self._tables[folder] = _table(self._read(sizes), sizes) if found else {}
            if (count := self._tables[folder].get("/".join(parts[-depth:]))) is not None:
                return count
        stats = shard.with_name(f"{parts[-1]}_stats.json")
        if stats.is_file():
            return check_int(f"'successes' in {stats}", self._read(str(stats)).get("successes"), 0)
        return None

    def _read(self, url: str) -> dict[str, Any]:
        return read_object(url, self._transport)


def read_object(url: str, transport: Transport) -> dict[str, Any]:
    try:
        stream = transport.open(url, 0, CancelScope(), is_tar=False)
        try:
            data = read_whole(stream, DEFAULT_LIMITS, "member_bytes")
        finally:
            stream.close()
        content = parse_json(data, DEFAULT_LIMITS)
        if not isinstance(content, dict):
            raise BadData("it is not a JSON object")
    except (BadData, OSError) as error:
        raise ConfigError(mask(f"cannot read counts from {url}: {describe(error)}")) from None
    return content


def _table(counts: Mapping[str, Any], origin: str) -> dict[str, int]:
    table = {}
    for name, count in counts.items():
        if (isinstance(count, str) and count.isdecimal()) or (
            isinstance(count, float) and count.is_integer()
        ):
            count = int(count)
        if type(count) is not int or count < 0:
            count = check_int(mask(f"the count of {name!r} in {origin}"), count, 0)
        table["/".join(name_parts(os.fspath(name)))] = count
    return table
