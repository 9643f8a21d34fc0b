"""Local outputs, and files that appear whole or not at all."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ...core.errors import ConfigError
from ...core.masking import mask
from ...core.seeds import stable_hash
from ...core.urls import local_path, scheme_of

# One slash is enough, since a Path has made `s3://bucket` into `s3:/bucket`.
_URL = re.compile(r"pipe:|(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]*:/")
_NAME_BYTES = 200  # leaves room for a temporary's ending


def looks_like_url(text: str) -> bool:
    return _URL.match(text) is not None


def local_output(path: str | os.PathLike[str]) -> Path:
    """The path of an output. A URL is refused, and not made a folder called `s3:`."""
    text = os.fspath(path)
    if scheme_of(text) == "file":
        text = local_path(text) or ""
    elif looks_like_url(text):
        shown = mask(re.sub(":/+", "://", text, count=1))
        raise ConfigError(
            f"{shown} is a URL, and this output is local. Name a local path and copy the result, "
            "or mount the store"
        )
    if "\0" in text:
        raise ConfigError(f"{text!r} is no path")
    return Path(os.path.expanduser(text))


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Writes to a hidden neighbour, which takes the name once it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_for(path)
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def temporary_for(path: Path) -> Path:
    return path.with_name(f"{_hidden(path)}.{uuid.uuid4().hex[:12]}.tmp")


def remove_temporaries(folder: Path, names: Iterable[str] | None = None) -> None:
    """Those that killed writers of these files left, or of any in this folder and below."""
    hidden = None if names is None else {_hidden(folder / name) for name in names}
    for leftover in folder.glob("**/.*.tmp" if hidden is None else ".*.tmp"):
        if hidden is None or leftover.name.rsplit(".", 2)[0] in hidden:
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)


def json_bytes(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, indent=1) + "\n"
    # Names that are not UTF-8 hold lone surrogates, and this spells them as JSON escapes.
    return text.encode("utf-8", "backslashreplace")


def write_json(path: Path, value: Any) -> None:
    with atomic_file(path) as file:
        file.write(json_bytes(value))


def _hidden(path: Path) -> str:
    fits = len(os.fsencode(path.name)) <= _NAME_BYTES
    return f".{path.name if fits else stable_hash(path.name)}"
