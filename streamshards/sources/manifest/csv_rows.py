"""The rows of CSV and TSV text, as spreadsheets and scripts save it."""

import contextlib
import csv
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple, TypeAlias

from ...core.errors import BadData
from ...core.limits import Limits
from ...core.masking import printable
from ...core.members import is_media_name
from ...io.text import lines_of

_SEPARATORS = "\t;,|"
_ROWS_TO_JUDGE = 100
_LONGEST_CELL = 64 << 20
_EXCEL_HINT = re.compile(r"sep=.\s*")
_VALUE = re.compile(r"https?://.*")
_Lines: TypeAlias = Callable[[], Iterator[str]]  # from the start, at each call


class _Record(NamedTuple):
    line: int
    cells: list[str]


def table_rows(
    text: IO[str], path: str, limits: Limits
) -> Iterator[tuple[dict[str, str] | BadData, int]]:
    """Each row or its fault, and its line. All values are text, so `007` stays as it is."""

    def lines() -> Iterator[str]:
        text.seek(0)
        return lines_of(text, limits)

    # csv has only this global limit, whose default is too small for a picture in base64.
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    separator = max(_SEPARATORS, key=lambda each: _regularity(_head(lines, each)))
    head = _head(lines, separator)
    header = _header(head) if head else _Record(0, [])
    names = _names(header, [row for row in head if row.line > header.line])
    for line, cells in _records(lines, separator, _quoting(lines, separator)):
        if line < header.line:
            message = (
                f"{path}: line {line} is taken for a title, and line {header.line} for the header"
            )
            warnings.warn(printable(message), RuntimeWarning, stacklevel=1)
        elif line == header.line or cells == header.cells:  # joined files repeat it
            continue
        elif any(map(str.strip, cells[len(names) :])) or len(cells) < len(_trimmed(names)):
            counts = f"the row has {len(cells)} cells and the header {len(_trimmed(names))}"
            yield BadData(f"{counts}; a cell that holds {separator!r} needs quotes"), line
        else:
            row = enumerate(zip(names, map(str.strip, cells)), 1)
            yield {name or f"column {n}": cell for n, (name, cell) in row if name or cell}, line


def _records(lines: _Lines, separator: str, quotes: bool, strict: bool = True) -> Iterator[_Record]:
    reader = csv.reader(
        lines(),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for cells in reader:
            is_hint = line == 1 and _EXCEL_HINT.fullmatch(separator.join(cells))
            if "".join(cells).strip(" \t\x1a") and not is_hint:
                yield _Record(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadData(f"line {line}: the CSV is cut short or wrongly quoted ({error})") from None


def _quoting(lines: _Lines, separator: str) -> bool:
    """Spreadsheets quote the cells of a TSV. In most others, a quotation mark is plain text."""
    if separator != "\t":
        return True
    try:
        quoted = Counter(len(cells) for _, cells in _records(lines, separator, quotes=True))
    except BadData:
        return False
    # If each line is a whole row, two stray marks must not make one cell of all between them.
    plain = Counter(len(cells) for _, cells in _records(lines, separator, quotes=False))
    return not (len(plain) == 1 and 1 not in plain and plain.total() > quoted.total())


def _head(lines: _Lines, separator: str) -> list[_Record]:
    head: list[_Record] = []
    with contextlib.suppress(BadData):
        records = _records(lines, separator, quotes=True, strict=False)
        head.extend(itertools.islice(records, _ROWS_TO_JUDGE))
    return head


def _regularity(head: list[_Record]) -> tuple[float, bool]:
    """The share of rows that the separator cuts alike, where the first names columns."""
    widths = Counter(len(cells) for _, cells in head if len(cells) > 1)
    if not widths:
        return 0, False
    header = _header(head)
    is_plausible = not _holds_data(header)
    return is_plausible + max(widths.values()) / len(head), is_plausible


def _header(head: list[_Record]) -> _Record:
    """The first row as wide as most, unless that holds data. Titles have one cell."""
    rows = [row for row in head if len(_trimmed(row.cells)) > 1] or head
    usual = Counter(len(_trimmed(row.cells)) for row in rows).most_common(1)[0][0]
    before = list(itertools.takewhile(lambda row: not _holds_data(row), rows))
    wide = (row for row in before if len(_trimmed(row.cells)) >= usual)
    return next(wide, before[-1] if before else rows[0])


def _holds_data(row: _Record) -> bool:
    return any(is_media_name(cell.strip()) or _VALUE.match(cell) for cell in row.cells)


def _names(header: _Record, below: list[_Record]) -> list[str]:
    # A first cell such as img_001, above img_002 and img_003, is no name of a column.
    forms = {re.sub("[0-9]+", "0", row.cells[0]) for row in (header, *below[:3]) if row.cells}
    if _holds_data(header) or (below and len(forms) == 1 and "0" in forms.pop()):
        raise BadData(f"the CSV has no header: put the columns' names above line {header.line}")
    names = [cell.strip() for cell in header.cells]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise BadData(f"line {header.line}: the CSV has two columns named {twice[0]!r}")
    return names


def _trimmed(cells: list[str]) -> list[str]:
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return cells[:count]
