"""A DuckDB database in a temporary folder, for joins that do not fit in memory."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from ..core.errors import import_extra

MEGABYTES = 800


@contextlib.contextmanager
def scratch_database(extra: str, megabytes: int, **settings: str) -> Iterator[Any]:
    duckdb = import_extra("duckdb", extra)
    with tempfile.TemporaryDirectory() as scratch:
        settings |= {"memory_limit": f"{megabytes}MB", "temp_directory": scratch}
        settings |= {"threads": str(max(1, min(os.cpu_count() or 1, megabytes // 400)))}
        settings |= {"preserve_insertion_order": "false", "autoinstall_known_extensions": "false"}
        with duckdb.connect(os.path.join(scratch, "db"), config=settings) as database:
            database.execute("SET enable_progress_bar = false")
            yield database
