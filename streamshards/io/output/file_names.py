"""The name of the file for a key or a shard, in every command that writes files."""

import hashlib
import re

LONGEST_NAME = 255  # bytes, on most file systems
_LONGEST_STEM = 200  # leaves room for an extension
# What hides a file, passes for a flag or is barred on Windows, and a % that reads as an escape.
_DOUBTFUL = re.compile(r'^[.\-_@$ ]|[/\\:*?"<>|]|%(?=[0-9A-Fa-f]{2})')
_BEFORE_A_HASH = "%7E"  # no other name has it, since a tilde is never escaped


def file_name(text: str, *, dots: bool = True, hashed: bool = False) -> str:
    """A printable name that leads nowhere else. No two texts get the same one.

    Doubtful characters are spelled as in a URL. A long name ends in a hash of the text, and so
    does a `hashed` one, for a place that would take two names for one.
    """
    doubtful = {match.start() for match in _DOUBTFUL.finditer(text)}
    name = "".join(
        char
        if char.isprintable() and place not in doubtful and (dots or char != ".")
        else "".join(f"%{byte:02X}" for byte in char.encode(errors="surrogatepass"))
        for place, char in enumerate(text)
    )
    if hashed or not 0 < len(name.encode()) <= _LONGEST_STEM:
        start = name.encode()[: _LONGEST_STEM - 19].decode(errors="ignore")
        return f"{start}{_BEFORE_A_HASH}{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return name


def shard_path(name: str) -> str:
    """Outputs mirror the shards' own folders and names, where those are visible and printable."""
    return "/".join(
        part if part.isprintable() and part[:1] not in ("", ".") else file_name(part)
        for part in name.split("/")
    )


def path_fault(path: str) -> str | None:
    """Why no file inside a folder can have this relative path."""
    parts = path.split("/")
    if {"", ".", ".."} & {*parts} or "\0" in path:
        return "its name would lead out of the folder"
    if any(len(part.encode(errors="replace")) > LONGEST_NAME for part in parts):
        return f"the name of its output is longer than {LONGEST_NAME} bytes"
    return None
