"""A folder of loose images as a source."""

import copy
import logging
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..contracts.source import Source
from ..core.errors import BadData, ConfigError, describe, is_local_fault
from ..core.limits import DEFAULT_LIMITS
from ..core.masking import printable
from ..core.members import IMAGE_FIELDS, TEXT_FIELDS, kind_of
from ..io.content_digests import digest, file_stamp
from ..io.listing import natural_order, walk
from .folder_metadata import FolderMetadata, is_metadata
from .parts.counting import SizedSample, size_of
from .parts.pieces import Pieces, known_counts

log = logging.getLogger("streamshards")
IMAGES_A_PART, _MOST_PARTS = 500, 4096
_SHOWN_PROBLEMS = 3


class ImageFolder(Source):
    """Each picture below a folder, with the `.txt` and `.json` of its name. Pass it to `ss.source`.

    A key is the picture's path in the folder, such as `2019/cat.jpg`. The rows of a
    `metadata.jsonl`, `.csv` or `.tsv` go into the `json` of the picture that they name.

    Args:
        folder: A local one. It is listed once.

    Raises:
        ConfigError: It holds no picture.

    Examples:
        >>> photos = ss.source(ss.ImageFolder("photos/")).decode_image(224)
        >>> [(x["__key__"], x["text"]) for x in photos.alt_text(missing="empty")]
        [('cat.jpg', '')]
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = os.path.abspath(os.path.expanduser(folder))
        paths = {os.path.relpath(path, self._folder) for path in walk(self._folder)}
        self.keys = sorted(filter(_is_image, paths), key=natural_order)
        if not self.keys:
            raise ConfigError(f"{self._folder} holds no image")
        texts = (path for path in paths if kind_of(path).lower() in TEXT_FIELDS)
        self._texts = {(os.path.splitext(path)[0], kind_of(path).lower()): path for path in texts}
        tables = sorted(os.path.join(self._folder, path) for path in paths if is_metadata(path))
        self._metadata = FolderMetadata(tables)
        unused = self._metadata.rows_beyond(os.path.join(self._folder, path) for path in paths)
        if problems := self._metadata.problems + [f"{place} is not there" for place in unused]:
            shown = printable("; ".join(problems[:_SHOWN_PROBLEMS]))
            log.warning("metadata is left out in %d places: %s", len(problems), shown)

    def parts(self) -> list[str]:
        return [self._folder]

    def read(self, part: str, start: int) -> Iterator[dict[str, Any] | Exception]:
        return map(self.sample, self.keys[start:])

    def count(self, part: str) -> int:
        return len(self.keys)

    def fingerprint(self, part: str) -> str:
        return digest(ascii(self.keys).encode())

    def for_job(self, known: Sequence[str], is_older: bool) -> Pieces:
        folder = self
        if self._metadata.unreadable and not is_older:
            raise ConfigError(f"{self._metadata.unreadable[0]}. Mend that file, or move it away")
        if is_older and self._metadata.used:
            log.warning(
                "an earlier release began this job without %s, so it goes on without it, unless it "
                "is an export with --overwrite. A job in a new folder reads it",
                printable(min(self._metadata.used)),
            )
            folder = copy.copy(self)
            folder._metadata = FolderMetadata([])
        buckets = _Buckets(folder, *known_counts(self.parts(), known))
        return Pieces(buckets, {"kind": "images"}, is_fixed=True)

    def sample(self, key: str) -> dict[str, Any] | Exception:
        sample: dict[str, Any] = {"__key__": key, "__url__": self._folder}
        for field, path in self._files(key).items():
            stamp = file_stamp(path)
            if not stamp:
                return BadData(f"{path} is no regular file")
            if stamp.size > DEFAULT_LIMITS.member_bytes:
                return BadData(f"{path} has {stamp.size:,} bytes, which is too many for a sample")
            try:
                sample[field] = Path(path).read_bytes()
            except OSError as error:
                if is_local_fault(error):
                    raise
                return BadData(describe(error))
        try:
            whole = SizedSample(self._metadata.members(sample, self._files(key).values()))
        except BadData as error:
            return BadData(f"its row of metadata cannot go into its .json: {error}")
        whole.size = size_of(sample)
        return whole

    def version_of(self, keys: list[str]) -> str:
        """Changes when one of these samples' files is written, or its metadata."""
        stamps = [(key, list(map(file_stamp, self._files(key).values()))) for key in keys]
        records = filter(None, (self._metadata.record(self._files(key).values()) for key in keys))
        return digest(ascii([*stamps, *records]).encode())

    def _files(self, key: str) -> dict[str, str]:
        files = {kind_of(key).lower(): key}
        for kind in TEXT_FIELDS:
            stems = (key, os.path.splitext(key)[0])  # cat.jpg.txt, else cat.txt
            if found := [self._texts[stem, kind] for stem in stems if (stem, kind) in self._texts]:
                files[kind] = found[0]
        return {field: os.path.join(self._folder, path) for field, path in files.items()}


class _Buckets(Source):
    """An image's part follows from its name alone, so new images move no old one."""

    def __init__(self, folder: ImageFolder, known: int) -> None:
        self._folder, (self._path,) = folder, folder.parts()
        least = known or min(_MOST_PARTS, max(1, len(folder.keys) // IMAGES_A_PART))
        self._keys: list[list[str]] = [[] for _ in range(1 << (least - 1).bit_length())]
        for key in folder.keys:
            self._keys[zlib.crc32(os.fsencode(key)) % len(self._keys)].append(key)

    def parts(self) -> list[tuple[str, int]]:
        return [(self._path, number) for number in range(len(self._keys))]

    def read(self, part: tuple[str, int], start: int) -> Iterator[dict[str, Any] | Exception]:
        return map(self._folder.sample, self._keys[part[1]][start:])

    def fingerprint(self, part: tuple[str, int]) -> object:
        return self._folder.version_of(self._keys[part[1]])


def _is_image(path: str) -> bool:
    return "." in path and kind_of(path).lower() in IMAGE_FIELDS
