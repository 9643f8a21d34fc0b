"""What a job's folder records of a finished shard. The job writes it, and `join` reads it too."""

import json
import os
from dataclasses import dataclass
from typing import Any

from ..core.errors import BadData
from ..core.limits import Limits
from ..io.content_digests import START_BYTES, digest, ends_digest, file_stamp, tar_digest
from ..io.output.locations import Location

RECORDS = ".streamshards"
PARTS = ".parts"  # ends the folder of the outputs of one manifest, or of one folder of images
LONGEST_NAME = 255


@dataclass(frozen=True)
class ShardRecord:
    """The fields with defaults are missing from older records."""

    settings: str  # a digest of the job's
    source: str | None  # a digest of a file's ends, or of a stream's URL
    shard: str  # masked, for display
    captions: int  # the rows of the output
    skipped: list[dict[str, str]]
    reading: dict[str, Any] | None = None  # the settings that decide which samples there are
    output: str | None = None  # a digest of the output
    start: str | None = None  # digests of a file's tar
    whole: str | None = None
    samples: str | None = None  # a digest of a stream's samples
    version: str | None = None  # a file's stamp, or what a server stated
    format: str | None = None  # of the output, unless it is JSON
    flags: dict[str, dict[str, int]] | None = None  # how often each flag is set, for each field
    joined: str | None = None  # a digest of the files that the job's pipeline joined
    digests: dict[str, str] | None = None  # of each sample, where the input may grow

    @classmethod
    def read(cls, path: Location) -> "ShardRecord | None":
        """None if there is none. Raises BadData if it is damaged."""
        try:
            content = json.loads(path.read())
            record = cls(**{name: content[name] for name in cls.__annotations__ if name in content})
            kinds = [type(part) for part in (record.shard, record.captions, record.skipped)]
            kinds += [type(skip[part]) for skip in record.skipped for part in ("stage", "reason")]
            if kinds != [str, int, list] + [str, str] * len(record.skipped):
                raise ValueError("a field has the wrong type")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BadData(f"the record {path} is damaged ({error})") from None
        return record

    def contradicts(self, path: str, limits: Limits, to_the_end: bool = False) -> bool:
        """Whether that file is surely another shard, by its size, its ends and its start.

        `to_the_end` also finds a change in the middle of a large shard, by reading all of it.
        """
        if not self.start and not os.path.isabs(self.shard):
            return False
        stamp = file_stamp(path)
        if not stamp or stamp.text == self.version or not self.source:
            return False
        if (ends := ends_digest(path)) is None:
            return False
        if ends != self.source and path.endswith(".tar") and self.shard.endswith(".tar"):
            return True
        known, most = (self.whole, None) if to_the_end else (self.start, START_BYTES)
        return bool(known) and tar_digest(path, limits, most) not in (None, known)


def record_path(folder: Location, name: str, kind: str) -> Location:
    if name_fault(name, f".{kind}"):
        return folder / RECORDS / "odd" / f"{digest(ascii(name).encode())}.{kind}"
    return folder / RECORDS / "shards" / f"{name}.{kind}"


def name_fault(name: str, ending: str) -> str | None:
    """Why no file in the folder can have this name."""
    parts = f"{name}{ending}".split("/")
    if ".." in parts or parts[0] in ("", RECORDS):
        return "its name would lead out of the folder, or into the job's records"
    if "\0" in name:
        return "its name holds a NUL"
    if any(len(part.encode(errors="replace")) > LONGEST_NAME for part in parts):
        return f"its name with {ending} is longer than {LONGEST_NAME} bytes"
    return None
