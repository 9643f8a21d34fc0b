"""Object stores through fsspec, and other schemes through webdataset's `gopen`."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import fsspec

from ...core.concurrency import CancelScope
from ...core.errors import ConfigError, describe
from ...core.masking import mask
from ...core.urls import scheme_of
from .connection import BLOCK, Connection, Head
from .ranges import StoreRanges, store_faults
from .read_ahead import PIECE, read_ahead

_OWN = ("pipe", "stdin", "http", "https")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "hf": "hf"}
# webdataset reaches these with curl, which needs no further package.
_LEFT_TO_GOPEN = ("sftp", "scp", "ftps", "ais", "htgs")


def serves(scheme: str) -> bool:
    """Whether fsspec reads this scheme. Raises if nothing does, or its package is missing."""
    if scheme in _OWN or scheme in _LEFT_TO_GOPEN or _registered(scheme):
        return False
    _check_installed(scheme)
    return True


def search(url: str, wild: bool, is_wanted: Callable[[str], bool]) -> tuple[list[str], str]:
    """The shards that a glob or a folder holds, and the folder if it was one."""
    prefix = f"{scheme_of(url)}://"
    try:
        store, path = fsspec.core.url_to_fs(url)
        store.invalidate_cache()
        if not wild and not store.isdir(path):
            return ([] if url.endswith("/") else [url]), ""
        names = store.glob(path) if wild else store.find(path)
    except Exception as error:
        raise ConfigError(f"cannot list {mask(url)}: {mask(describe(error), url)}") from None
    if not wild or url.endswith("*"):
        names = filter(is_wanted, names)
    # What stands between the scheme and the store's own path: a host, a user.
    bare = path.rstrip("/")
    if url.rstrip("/").endswith(bare):
        prefix = url.rstrip("/").removesuffix(bare)
    found = [prefix + name for name in names if not name.rpartition("/")[2].startswith(".")]
    return found, "" if wild else prefix + bare


def is_absent(url: str) -> bool:
    """Other faults are left to the read, which tries again and names them."""
    try:
        store, path = fsspec.core.url_to_fs(url)
        store.info(path)
    except Exception as error:
        return isinstance(error, FileNotFoundError)
    return False


def connect_store(url: str, offset: int, timeout: float, scope: CancelScope) -> Connection:
    with contextlib.closing(StoreRanges(url)) as ranges:
        yield (head := ranges.head()._replace(start=offset))
        if ranges.is_concurrent and head.size is not None:
            yield from read_ahead(ranges.fetch, offset, head.size, scope)
            return
        while block := ranges.fetch(offset, offset + PIECE):
            offset += len(block)
            yield block


def connect_gopen(url: str, offset: int, timeout: float, scope: CancelScope) -> Connection:
    handler = importlib.import_module("webdataset.gopen").gopen_schemes[scheme_of(url)]
    with store_faults(), contextlib.closing(handler(url, "rb", BLOCK)) as file:
        yield Head()
        while block := file.read(BLOCK):
            yield block


def _registered(scheme: str) -> bool:
    """Whether the user gave webdataset a handler, which takes importing it first."""
    module: Any = sys.modules.get("webdataset.gopen")
    handler = module and module.gopen_schemes.get(scheme)
    return bool(handler) and getattr(handler, "__module__", "") != "webdataset.gopen"


@functools.cache
def _check_installed(scheme: str) -> None:
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        extra = f" (the '{_EXTRAS[scheme]}' extra of streamshards)" if scheme in _EXTRAS else ""
        raise ConfigError(f"{scheme}:// needs another package. {error}{extra}") from None
    except ValueError:
        raise ConfigError(
            f"nothing reads {scheme}:// URLs; use a pipe: command, or register the scheme "
            "with fsspec or in webdataset.gopen_schemes"
        ) from None
