"""Where a job's folder keeps its records."""

from ..io.content_digests import digest
from ..io.output.file_names import path_fault
from ..io.output.locations import Location

RECORDS = ".streamshards"
ROWS = f"{RECORDS}/rows/"  # what an export merges into one file


def record_path(folder: Location, name: str, kind: str, group: str = "shards") -> Location:
    if path_fault(f"{name}.{kind}"):
        return folder / RECORDS / "odd" / f"{digest(ascii(name).encode())}.{kind}"
    return folder / RECORDS / group / f"{name}.{kind}"
