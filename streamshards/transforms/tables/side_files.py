"""Finds, checks and parses the file that goes with each shard."""

import os
import threading
from collections.abc import Sequence
from typing import Any

from ...core.errors import BadData
from ...core.limits import Limits
from ...core.urls import is_shard_name, local_path
from ...io.content_digests import digest, file_stamp
from ...io.output.locations import FileState, LocalLocation, Location
from ...sidecars.names import SideNames
from ...sidecars.rows import EVERYTHING, SIDE_FORMATS, Selection, load_rows
from ...sources.job_shards import PIECES
from .open_files import OpenFiles
from .provenance import Provenance


class NoSideFile(BadData):
    """The folder has nothing for the shard."""


class SideFiles:
    """A shard has one file. A manifest or a folder of images has a folder of them."""

    def __init__(
        self,
        folder: Location,
        urls: Sequence[str],
        limits: Limits,
        selection: Selection = EVERYTHING,
    ) -> None:
        self._selection, self._names = selection, SideNames(urls)
        self._folder, self._urls, self._limits = folder, urls, limits
        self._provenance = Provenance(folder, limits)
        self._parsed = OpenFiles()
        self._found: dict[str, Location] = {}
        self._states: dict[str, tuple[int, tuple[Location, ...], FileState | None]] = {}
        self._checked: dict[str, tuple[object, str | None]] = {}
        self._made: dict[str, int] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return SideFiles, (self._folder, self._urls, self._limits, self._selection)

    def name(self, url: str) -> str:
        """Of the shard's file, or of the one that it lacks."""
        return str(self._find(url) or self._folder / f"{self._names.of(url)[-1]}.json")

    def paths(self, url: str) -> tuple[Location, ...]:
        """Empty if the folder has nothing for the shard."""
        found = self._find(url)
        if found and found.name.endswith(PIECES):
            return tuple(each for each in found.visible_files() if _format_of(each) in SIDE_FORMATS)
        return (found,) if found else ()

    def warn(self, text: str) -> None:
        """Once for each text."""
        self._provenance.warn(text)

    def warn_if_newer(self, url: str, key: str) -> None:
        """A manifest's rows and loose images may change under their keys, which shards do not."""
        found = self._found.get(url)
        if not isinstance(found, LocalLocation) or not found.name.endswith(PIECES):
            return
        if url not in self._made:
            stamps = filter(None, (file_stamp(str(path)) for path in self.paths(url)))
            self._made[url] = max((stamp.modified for stamp in stamps), default=0)
        stamp = file_stamp(url) or file_stamp(os.path.join(url, key))
        if stamp and stamp.modified > self._made[url]:
            self.warn(
                f"{url} has changed since {found} was made, so its keys may now be other "
                "samples'. Run the job again"
            )

    def content_digest(self, url: str) -> str | None:
        digests = [digest(path.read()) for path in self.paths(url)]
        return digest(" ".join(digests).encode()) if digests else None

    def records(self, url: str, salt: int = 0) -> dict[Any, Any]:
        with self._lock:
            try:
                return self._records(url, salt)
            except NoSideFile:
                raise
            except BadData as error:
                # A run that skips logs only its first few samples, which name one file.
                self._provenance.warn(str(error))
                raise

    def _find(self, url: str) -> Location | None:
        """The longest end of the shard's path that the folder mirrors."""
        if url not in self._found:
            stems = self._names.of(url)
            files = (self._folder / f"{stem}.{format}" for format in SIDE_FORMATS for stem in stems)
            folders = (self._folder / f"{stem}{PIECES}" for stem in stems if not is_shard_name(url))
            found = next((file for file in files if file.is_file()), None) or next(
                (folder for folder in folders if folder.is_dir()), None
            )
            if found is None:
                return None
            self._found[url] = found
            if isinstance(found, LocalLocation) and found.is_file():
                twins = (found.path.with_suffix(f".{format}") for format in SIDE_FORMATS)
                if twin := next((x for x in twins if x != found.path and x.is_file()), None):
                    self.warn(f"{found} is joined, and {twin.name} beside it is not")
        return self._found[url]

    def _look(self, url: str, salt: int) -> tuple[tuple[Location, ...], FileState | None]:
        """One local file is looked at for each sample, and all else once in a pass."""
        known = self._states.get(url)
        if known and known[0] == salt:
            return known[1:]
        paths = self.paths(url)
        states = [state for path in paths if (state := path.state())]
        whole = None
        if states and len(states) == len(paths):
            whole = FileState(sum(state.size for state in states), ascii(states))
        if not isinstance(self._folder, LocalLocation) or paths[:1] not in ((), (self._find(url),)):
            self._states[url] = salt, paths, whole
        return paths, whole

    def _records(self, url: str, salt: int) -> dict[Any, Any]:
        paths, state = self._look(url, salt)
        if state is None:
            raise NoSideFile(f"there is no {self.name(url)} for this shard")
        if state.size > (limits := self._limits).member_bytes * len(paths):
            what = f"{self.name(url)} has {state.size:,} bytes"
            raise BadData(limits.refusal("member_bytes", what))
        self._check_shard(paths[0], url, state)
        key = self._found[url], state
        records = self._parsed.get(key, state.size, lambda: self._parse(paths), salt)
        if not isinstance(records, dict):
            raise BadData(str(records))
        return records

    def _check_shard(self, path: Location, url: str, state: FileState) -> None:
        shard = local_path(url)
        stamps = state, shard and file_stamp(shard)
        if url not in self._checked or self._checked[url][0] != stamps:
            self._checked[url] = stamps, self._provenance.mismatch(path, url)
        if mismatch := self._checked[url][1]:
            raise BadData(mismatch)

    def _parse(self, paths: Sequence[Location]) -> dict[Any, Any] | BadData:
        records: dict[Any, Any] = {}
        for path in paths:
            try:
                records |= load_rows(
                    data := path.read(), _format_of(path), self._limits, self._selection
                )
            except BadData as error:
                return BadData(f"{path} cannot be joined: {error}")
            except PermissionError as error:
                return BadData(f"{path} cannot be joined: {error.strerror}")
            self._provenance.check_bytes(path, data)
        return records


def _format_of(path: Location) -> str:
    return path.name.rpartition(".")[2]
