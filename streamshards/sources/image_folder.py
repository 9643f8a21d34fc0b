"""A folder of loose images as a source."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..contracts.source import Source
from ..core.errors import BadData, ConfigError, describe, is_local_fault
from ..core.limits import DEFAULT_LIMITS
from ..core.members import IMAGE_FIELDS, TEXT_FIELDS, kind_of
from ..io.content_digests import digest, file_stamp
from ..io.listing import natural_order, walk


class ImageFolder(Source):
    """Each image below a folder, with the `.txt` and `.json` of its name.

        ss.source(ss.ImageFolder("photos/")).decode_image(224).alt_text(missing="empty")

    A key is the image's path in the folder, such as `2019/cat.jpg`. The folder is listed once.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = os.path.abspath(os.path.expanduser(folder))
        paths = {os.path.relpath(path, self._folder) for path in walk(self._folder)}
        self.keys = sorted(filter(_is_image, paths), key=natural_order)
        if not self.keys:
            raise ConfigError(f"{self._folder} holds no image")
        texts = (path for path in paths if kind_of(path).lower() in TEXT_FIELDS)
        self._texts = {(os.path.splitext(path)[0], kind_of(path).lower()): path for path in texts}

    def parts(self) -> list[str]:
        return [self._folder]

    def read(self, part: str, start: int) -> Iterator[dict[str, Any] | Exception]:
        return map(self.sample, self.keys[start:])

    def count(self, part: str) -> int:
        return len(self.keys)

    def fingerprint(self, part: str) -> str:
        return digest(ascii(self.keys).encode())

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
        return sample

    def version_of(self, keys: list[str]) -> str:
        """Changes when one of these samples' files is written."""
        stamps = [(key, list(map(file_stamp, self._files(key).values()))) for key in keys]
        return digest(ascii(stamps).encode())

    def _files(self, key: str) -> dict[str, str]:
        files = {kind_of(key).lower(): key}
        for kind in TEXT_FIELDS:
            stems = (key, os.path.splitext(key)[0])  # cat.jpg.txt, else cat.txt
            if found := [self._texts[stem, kind] for stem in stems if (stem, kind) in self._texts]:
                files[kind] = found[0]
        return {field: os.path.join(self._folder, path) for field, path in files.items()}


def _is_image(path: str) -> bool:
    return "." in path and kind_of(path).lower() in IMAGE_FIELDS
