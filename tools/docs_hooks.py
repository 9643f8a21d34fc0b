"""Brings the pages and programs from outside docs/ into the site, and each command's help."""

import contextlib
import io
import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

from streamshards.cli import main

ROOT = Path(__file__).parent.parent
OUTSIDE = (
    "README.md",
    "CONTRIBUTING.md",
    "examples/*.*",
    "tools/*.sbatch",
    "tools/benchmarks/*.py",
)


def on_files(files: Files, config: Any) -> None:
    for path in (path for pattern in OUTSIDE for path in ROOT.glob(pattern)):
        name = "index.md" if path == ROOT / "README.md" else str(path.relative_to(ROOT))
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """In the site, docs/ and the root of the checkout are one folder."""
    if page.file.src_uri == "commands.md":
        markdown += "".join(map(_help_of, re.findall(r"^\| `(\w+) ", markdown, re.MULTILINE)))
    return re.sub(r"\]\((?:docs|\.\.)/", "](", markdown)


def _help_of(command: str) -> str:
    os.environ["COLUMNS"] = "100"
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.suppress(SystemExit):
        main([command, "--help"])
    return f"\n## {command}\n\n```text\n{said.getvalue()}```\n"
