"""CSV files in which names stay text."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any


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


def written_rows(file: Path, header: Sequence[str]) -> Iterator[list[Any]]:
    """The rows of a file of `write_table`. Any other form, such as a spreadsheet's, is a `ValueError`."""
    with open(file, newline="", encoding="utf-8") as text:
        if text.readline(1000) != "\ufeff" + ",".join(f'"{name}"' for name in header) + "\r\n":
            raise ValueError("another header")
        try:
            for row in csv.reader(text, quoting=csv.QUOTE_NONNUMERIC):
                if len(row) != len(header):
                    raise ValueError("another number of columns")
                yield row
        except csv.Error as error:
            raise ValueError(error) from None


def is_written_table(file: Path, header: Sequence[str]) -> bool:
    try:
        return all(written_rows(file, header))
    except ValueError:
        return False


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, quoted or not."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
