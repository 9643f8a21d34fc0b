"""What a job's folder records of a finished shard. The job writes it, and `join` reads it too."""

import json
from dataclasses import dataclass
from typing import Any

from ..core.errors import BadData
from ..io.output.atomic import json_bytes
from ..io.output.locations import Location
from .fingerprint import Fingerprint


@dataclass(frozen=True)
class ShardRecord:
    """It is stored flat, with the fingerprint's fields among its own."""

    settings: str  # the digest of the job's description
    shard: str  # masked, for display
    captions: int  # the samples in the output
    skipped: list[dict[str, str]]
    fingerprint: Fingerprint
    output: str | None = None  # a digest of the output
    format: str | None = None  # the output's extension, unless it is json
    path: str | None = None  # of the output in the folder, unless it is NAME.FORMAT
    loose: dict[str, str | None] | None = None  # the shard's other files, with their digests
    stamp: str | None = None  # of all those files, which spares reading them
    flags: dict[str, dict[str, int]] | None = None  # how often each flag is set, for each field
    removed: dict[str, int] | None = None  # how many samples each stage took away

    @classmethod
    def read(cls, path: Location) -> "ShardRecord | None":
        """None if the shard has no record. Raises BadData if it is damaged."""
        try:
            content = json.loads(path.read())
            fingerprint = Fingerprint(**_fields_of(Fingerprint, content))
            record = cls(**_fields_of(cls, content), fingerprint=fingerprint)
            kinds = [type(part) for part in (record.shard, record.captions, record.skipped)]
            kinds += [type(skip[part]) for skip in record.skipped for part in ("stage", "reason")]
            if kinds != [str, int, list] + [str, str] * len(record.skipped):
                raise ValueError("a field has the wrong type")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BadData(f"the record {path} is damaged ({error})") from None
        return record

    def write(self, path: Location) -> None:
        content = vars(self) | vars(self.fingerprint) | {"fingerprint": None}
        path.write(json_bytes({x: y for x, y in content.items() if y is not None or x == "source"}))

    def output_path(self, name: str) -> str:
        return self.path or f"{name}.{self.format or 'json'}"

    def files(self, name: str) -> dict[str, str | None]:
        """The paths of all that the job wrote for the shard of that name, with their digests."""
        return {self.output_path(name): self.output, **(self.loose or {})}


def _fields_of(kind: type, content: dict[str, Any]) -> dict[str, Any]:
    return {name: content[name] for name in kind.__annotations__ if name in content}
