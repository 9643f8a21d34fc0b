"""A key-value store in several LMDB files, shared by threads and processes."""

import json
import os
import re
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ...core.errors import ConfigError, import_extra
from ...io.output.atomic import write_json

T = TypeVar("T")
FORMAT = 1
_DESCRIPTION = "cache.json"
_OWN_FILE = re.compile(r"\d+\.lmdb(-lock)?|\.?cache\.json.*")
_FIRST_MAP_SIZE, _READERS = 64 << 20, 1024

# LMDB allows a process one handle on a file, and none that came through a fork.
_open_files: weakref.WeakValueDictionary[str, "_File"] = weakref.WeakValueDictionary()
_registry_lock = threading.Lock()


def _after_fork() -> None:
    global _registry_lock
    _registry_lock = threading.Lock()
    for file in _open_files.values():
        file.lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


class _File:
    """The lock lets the map grow, which LMDB allows only between transactions."""

    def __init__(self, path: str) -> None:
        self.lock = threading.Lock()
        self._path = path
        self._lmdb = import_extra("lmdb", "cache")
        self._env: Any = None
        self._opened_as: tuple[int, int] | None = None
        self._writable = False

    def transact(self, action: Callable[[Any], T], write: bool) -> T | None:
        with self.lock:
            try:
                if not self._open(write):
                    return None
                while True:
                    try:
                        with self._env.begin(write=write, buffers=True) as transaction:
                            return action(transaction)
                    except self._lmdb.MapFullError:
                        self._env.set_mapsize(2 * self._env.info()["map_size"])
                    except self._lmdb.MapResizedError:
                        self._env.set_mapsize(0)  # takes the size that another process set
            except (self._lmdb.Error, OSError) as error:
                raise ConfigError(f"the cache file {self._path} cannot be used: {error}") from error

    def _open(self, write: bool) -> bool:
        try:
            details = os.stat(self._path)
        except FileNotFoundError:
            details = None
        exists = details is not None and details.st_size > 0
        if details and self._opened_as == (os.getpid(), details.st_ino) and self._writable >= write:
            return True
        if self._env is not None:
            self._env.close()
        self._env = self._opened_as = None
        if not exists and not write:
            return False
        if locking := os.access(os.path.dirname(self._path), os.W_OK):
            _reserve(f"{self._path}-lock")
        self._env = self._lmdb.open(
            self._path,
            subdir=False,
            readonly=not write,
            lock=locking,
            map_size=_FIRST_MAP_SIZE,
            max_readers=_READERS,
            sync=False,
        )
        self._env.reader_check()  # frees the slots of killed readers
        self._opened_as, self._writable = (os.getpid(), os.stat(self._path).st_ino), write
        return True


def _reserve(lock_file: str) -> None:
    """LMDB maps its lock file, and a page that a full disk cannot supply would be a SIGBUS."""
    with open(lock_file, "ab") as file:
        file.write(bytes(max(0, 64 * (_READERS + 2) - file.tell())))


class Store:
    """Touches no file until it is used."""

    def __init__(self, folder: Path, shards: int, readonly: bool) -> None:
        self._folder, self._shards, self._readonly = folder, shards, readonly
        self._files: list[_File] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._folder, self._shards, self._readonly)

    def get(self, key: bytes, decode: Callable[[memoryview], T]) -> T | None:
        def read(transaction: Any) -> T | None:
            data = transaction.get(key)
            return None if data is None else decode(data)

        return self._file(key).transact(read, write=False)

    def put(self, key: bytes, data: bytes) -> None:
        self._file(key).transact(lambda transaction: transaction.put(key, data), write=True)

    def _file(self, key: bytes) -> _File:
        with _registry_lock:
            if not self._files:
                self._check_description()
                folder = self._folder.resolve()
                paths = [str(folder / f"{number:03d}.lmdb") for number in range(self._shards)]
                self._files = [_open_files.setdefault(path, _File(path)) for path in paths]
        return self._files[int.from_bytes(key[:4], "little") % self._shards]

    def _check_description(self) -> None:
        path = self._folder / _DESCRIPTION
        try:
            if not path.exists():
                if self._readonly:
                    raise ConfigError(f"there is no cache in {self._folder} to open read-only")
                names = os.listdir(self._folder) if self._folder.is_dir() else []
                if not all(map(_OWN_FILE.fullmatch, names)):
                    raise ConfigError(
                        f"{self._folder} holds other files; give the cache its own folder"
                    )
                write_json(path, {"format": FORMAT, "shards": self._shards})
            found = json.loads(path.read_bytes())
            version, shards = found["format"], found["shards"]
        except (OSError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise ConfigError(f"the cache in {self._folder} cannot be opened: {error!r}") from error
        if version != FORMAT:
            raise ConfigError(
                f"the cache in {self._folder} has format {version}; upgrade streamshards"
            )
        if shards != self._shards:
            raise ConfigError(f"the cache in {self._folder} was made with shards={shards}")
