"""From a spec to the URLs of its shards."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from ..core.errors import ConfigError
from ..core.limits import DEFAULT_LIMITS, Limits
from ..core.masking import mask
from ..core.urls import ShardUrl, as_path, is_shard_name, is_table_name, local_path, scheme_of
from .braces import expand_braces
from .remote import stores

Spec: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# No path or command can hold a NUL, so these stand in safely while braces are expanded.
_ESCAPES = {"\\{": "\0a", "\\}": "\0b", "\\::": "\0c"}
_IPV6_HOST = re.compile(r"(?<=[/@])\[[0-9a-fA-F:.]+\]")
_TO_LOOK_UP = re.compile(r"[*?\[~]")
_WILDCARD = re.compile(r"[*?\[]")


class _Kind(NamedTuple):
    is_name: Callable[[str], bool]
    hint: str


_TARS = _Kind(is_shard_name, "shards end in .tar, .tar.gz, ..., and ss.parquet reads Parquet")
_TABLES = _Kind(is_table_name, "Parquet files end in .parquet")
_EITHER = _Kind(
    lambda name: is_shard_name(name) or is_table_name(name),
    "shards end in .tar, .tar.gz, ... or .parquet",
)


def list_shards(spec: Spec, *, limits: Limits = DEFAULT_LIMITS) -> list[ShardUrl]:
    r"""The URLs that `ss.shards(spec)` reads, in order. Each is a `str` with a `name`.

    Use it to set some shards aside for validation.

    Args:
        spec: As for `ss.shards`. Braces are expanded and `::` parts specs; write `\{`, `\}` and
            `\::` for the characters themselves.
        limits: Its `shards` bounds a brace range.

    Raises:
        ConfigError: A folder or a glob holds no shard.

    Examples:
        >>> ss.list_shards("a-{08..10}.tar")
        ['a-08.tar', 'a-09.tar', 'a-10.tar']
    """
    return _list(spec, limits, _TARS)


def list_tables(spec: Spec, limits: Limits) -> list[ShardUrl]:
    return _list(spec, limits, _TABLES)


def list_data(spec: Spec, limits: Limits = DEFAULT_LIMITS) -> list[ShardUrl]:
    """Tars or Parquet files. A folder that holds tars means only its tars."""
    urls = _list(spec, limits, _EITHER)
    if len(set(map(is_table_name, urls))) > 1:
        raise ConfigError("the spec names both tars and Parquet files; give one kind at a time")
    return urls


def _list(spec: Spec, limits: Limits, kind: _Kind) -> list[ShardUrl]:
    if isinstance(spec, str | os.PathLike):
        spec = [spec]
    if not isinstance(spec, Iterable) or isinstance(spec, bytes | set | frozenset):
        raise ConfigError(
            f"spec must be a path, a URL or a list of them, not {type(spec).__name__}"
        )
    urls: list[ShardUrl] = []
    for entry in spec:
        if isinstance(entry, ShardUrl):
            urls.append(entry)
            continue
        places = list(expand(entry, limits))
        # A long brace range holds nothing to look up, and is checked at one go.
        if all(map(kind.is_name, places)) and not _TO_LOOK_UP.search("\n".join(places)):
            for scheme in {scheme_of(place) for place in places} - {"", "file"}:
                stores.serves(scheme)
            urls += map(ShardUrl, places)
        else:
            urls += (url for place in places for url in _search(place, kind))
    if not urls:
        raise ConfigError("the spec names no shard")
    # Among others it is one shard that is missing, which `on_error` may skip.
    if len(urls) == 1 and not kind.is_name(urls[0]) and _is_absent(urls[0]):
        raise ConfigError(f"there is no file or folder {mask(urls[0])!r}")
    return urls


def _is_absent(url: str) -> bool:
    if (path := local_path(url)) is not None:
        return not os.path.lexists(path)
    return stores.serves(scheme_of(url)) and stores.is_absent(url)


def expand(entry: str | os.PathLike[str], limits: Limits) -> Iterator[str]:
    """Splits at `::` and expands braces."""
    if not isinstance(entry, str | os.PathLike):
        raise ConfigError(f"a spec must be a path or a URL, not {type(entry).__name__}")
    text = entry if isinstance(entry, str) else as_path(os.fspath(entry))
    if "\0" in text or not text.strip():
        raise ConfigError(f"{mask(text)!r} is no path or URL")
    if ("{" not in text and "::" not in text) or os.path.lexists(text):
        yield text
        return
    hidden = _IPV6_HOST.sub(lambda host: host[0].replace("::", "\0c"), text)
    for escape, stand_in in _ESCAPES.items():
        hidden = hidden.replace(escape, stand_in)
    parts = hidden.split("::") if isinstance(entry, str) else [hidden]
    for url in expand_braces([part for part in parts if part], limits):
        if "\0" in url:
            for escape, stand_in in _ESCAPES.items():
                url = url.replace(stand_in, escape[1:])
        yield url


def natural_order(path: str) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path


def walk(folder: str) -> Iterator[str]:
    """Every visible file below a folder, through links. An unreadable folder raises."""

    def refuse(error: OSError) -> None:
        raise ConfigError(f"cannot list {error.filename}: {error.strerror}") from error

    seen = {os.path.realpath(folder)}
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visible = sorted(name for name in folders if not name.startswith("."))
        folders.clear()
        for name in visible:
            target = os.path.realpath(os.path.join(parent, name))
            if target not in seen:
                seen.add(target)
                folders.append(name)
        yield from (os.path.join(parent, name) for name in names if not name.startswith("."))


def _search(place: str, kind: _Kind) -> list[ShardUrl]:
    if place.startswith("~"):
        place = os.path.expanduser(place)
    scheme = scheme_of(place)
    if scheme not in ("", "file") and not stores.serves(scheme):
        return [ShardUrl(place)]
    wild = _WILDCARD.search(place) is not None
    if not wild and kind.is_name(place):
        return [ShardUrl(place)]
    path = local_path(place)
    folder = ""
    if path is None:
        found, folder = stores.search(place, wild, kind.is_name)
    elif os.path.isdir(path):
        found, folder = list(filter(kind.is_name, walk(path))), path
    elif wild and not os.path.lexists(path):
        found = _glob(path, kind)
    elif path.endswith("/"):
        raise ConfigError(f"there is no folder {mask(place)!r}")
    else:
        found = [place]
    if not found:
        raise ConfigError(f"no shard found in {mask(place)!r}; {kind.hint}")
    if kind is _EITHER and any(map(is_shard_name, found)):
        found = [name for name in found if not is_table_name(name)]
    urls = [ShardUrl(url) for url in sorted(found, key=natural_order)]
    for url in urls if folder else ():
        url.folder = folder
    return urls


def _glob(pattern: str, kind: _Kind) -> list[str]:
    matches = [as_path(match) for match in glob.glob(pattern, recursive=True)]
    found = {match for match in matches if not os.path.isdir(match)}
    # `data/*` also matches the sizes.json and the parquet files that lie beside shards.
    if pattern.endswith("*"):
        found = set(filter(kind.is_name, found)) or found
    for folder in filter(os.path.isdir, matches):
        found.update(filter(kind.is_name, walk(folder)))
    return list(found)
