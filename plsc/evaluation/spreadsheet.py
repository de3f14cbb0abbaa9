"""CSV files in which names stay text."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path


def write_table(file: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> int:
    """Returns the number of rows."""
    count = 0
    # Without the byte-order mark, Excel misreads every name outside ASCII.
    with open(file, "w", newline="", encoding="utf-8-sig", errors="backslashreplace") as text:
        table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(header)
        for row in rows:
            table.writerow([_as_text(cell) if isinstance(cell, str) else cell for cell in row])
            count += 1
    return count


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, quoted or not."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
