"""What kind of place a URL names, and what the shard there is called."""

import os
import re
from urllib.parse import unquote, urlsplit

from .masking import without_credentials
from .seeds import stable_hash

SUFFIXES = (
    *(".tar", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tar.zstd"),
    *(".tgz", ".tbz", ".tbz2", ".txz", ".tzst"),
)
TABLE_SUFFIXES = (".parquet", ".parq", ".pq")
_SUFFIX = re.compile(
    f"(?:{'|'.join(map(re.escape, (*SUFFIXES, *TABLE_SUFFIXES)))})$", re.IGNORECASE
)
_PLAIN = re.compile(r"(?:\w+://[\w.:-]+)?(?:[\w.=-]*/)+\w[\w.-]*")
_SCHEME = re.compile(r"(pipe|file):|([A-Za-z][A-Za-z0-9+.-]*)://")


class ShardUrl(str):
    """A URL that is already expanded: given back as a spec, it is taken as it stands."""

    folder = ""

    @property
    def name(self) -> str:
        """The path below the folder in which it was found, else its stem. No tar suffix."""
        if self.folder:
            return _SUFFIX.sub("", self[len(self.folder) :].lstrip("/"))
        return stem(self)

    @property
    def is_path(self) -> bool:
        return not scheme_of(self)


def scheme_of(url: str) -> str:
    """Empty for a plain path."""
    if url == "-":
        return "stdin"
    match = _SCHEME.match(url)
    return (match[1] or match[2]).lower() if match else ""


def local_path(url: str) -> str | None:
    scheme = scheme_of(url)
    if scheme == "file":
        return unquote(urlsplit(url).path)
    return None if scheme else url


def as_path(path: str) -> str:
    """Spells a file's path so that it cannot be taken for a command or for stdin."""
    return os.path.join(".", path) if scheme_of(path) else path


def is_shard_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_table_name(name: str) -> bool:
    is_signed = name.lower().startswith(("http://", "https://"))
    return (name.partition("?")[0] if is_signed else name).lower().endswith(TABLE_SUFFIXES)


def name_parts(url: str) -> list[str]:
    """The folders and the stem of the tar that a URL or a command names."""
    scheme = scheme_of(url)
    path = url
    if scheme == "pipe":
        words = (word.partition("?")[0] for word in re.split(r"""[\s'";|<>()]+""", url[5:]))
        tars = [word for word in words if is_shard_name(word)]
        if not tars:
            return [f"pipe-{stable_hash(without_credentials(url)):016x}"]
        path = tars[0].rpartition("@")[2]
    elif scheme == "stdin":
        path = "stdin"
    elif scheme in ("http", "https", "file"):
        path = unquote(urlsplit(url).path)
    elif scheme:
        path = url.partition("://")[2].partition("?")[0].rpartition("@")[2]
    parts = [part for part in path.split("/") if part not in ("", ".", "..")] or ["shard"]
    return [*parts[:-1], _SUFFIX.sub("", parts[-1]) or parts[-1]]


def stem(url: str) -> str:
    if _PLAIN.fullmatch(url):  # a long list of shards is named at every start
        return _SUFFIX.sub("", url.rpartition("/")[2])
    return name_parts(url)[-1]
