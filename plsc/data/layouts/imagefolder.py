"""Hugging Face's image folders: a metadata.csv with `file_name` and a label, in the root or in each split."""

from collections.abc import Iterator
from pathlib import Path

from plsc.data import splits
from plsc.data.columns import LABEL_HEADINGS, Columns
from plsc.data.formats.text_table import Table
from plsc.data.hints import Hints
from plsc.data.layouts.layout import Layout, Part, line_of
from plsc.data.rows import Row

_NAME = "metadata.csv"


def _read(root: Path, part: Path) -> Iterator[Row]:
    table = Table(part, part.parent, 1)
    columns = Columns(str(part), table.header, table.other_columns, Hints())
    for _, cells in table.rows():
        yield columns.row(f"{part.parent.name}/{cells[table.path_columns[0]]}", cells)


def own_list(root: Path) -> Path | None:
    """The metadata.csv of a folder without splits, if it has one."""
    return root / _NAME if _is_signature(root / _NAME) else None


def _is_signature(file: Path) -> bool:
    header = set(line_of(file, 0))
    return "file_name" in header and bool(header & set(LABEL_HEADINGS))


IMAGEFOLDER = Layout(
    ("imagefolder",), [Part([f"{word}/{_NAME}"], word) for word in splits.WORDS], _is_signature, _read
)
