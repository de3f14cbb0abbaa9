"""The lists without a header that other tools write. Each is known by a signature that all its rows have."""

import re
from dataclasses import replace

import numpy as np

from plsc.data import cameras
from plsc.data.formats.text_table import Table
from plsc.data.hints import Hints

_WHOLE_NUMBER = re.compile(r"\+?\d+([.,]0*|(\.\d*)?e\+\d+)?", re.IGNORECASE)


def declared_columns(table: Table, hints: Hints) -> tuple[list[int], Hints]:
    """The columns that still count, and the hints with those columns that the tool defines."""
    if table.header or table.width < 3:
        return table.other_columns, hints
    if hints.label_column in (None, "2") and _has_cameras(table):
        hints = replace(hints, label_column="2", camera_column=hints.camera_column or "3")
    is_numbered = any(name and name.isdecimal() for name in (hints.split_column, hints.camera_column))
    if hints.label_column or is_numbered:
        return table.other_columns, hints
    label = _im2rec(table) or _paddleclas(table) or _face2rec(table, hints)
    if label is None:
        return table.other_columns, hints
    return [label], hints


def _has_cameras(table: Table) -> bool:
    """The path, the label and a camera such as c3."""
    return table.path_columns == (0,) and table.width == 3 and _all(table, 2, cameras.WRITTEN)


def _im2rec(table: Table) -> int | None:
    """An index that never repeats, the label and the path."""
    has_shape = table.path_columns == (2,) and table.width == 3
    return 1 if has_shape and _is_an_index(table, 0) and _all(table, 1, _WHOLE_NUMBER) else None


def _paddleclas(table: Table) -> int | None:
    """The path, the label and an id that never repeats."""
    has_shape = table.path_columns == (0,) and table.width == 3
    return 1 if has_shape and _is_an_index(table, 2) else None


def _face2rec(table: Table, hints: Hints) -> int | None:
    """1 for an aligned face or 0 for a photo, the path and the label. A box and landmarks may follow."""
    if table.path_columns != (1,) or not _all(table, 2, _WHOLE_NUMBER):
        return None
    flags = {cells[0] for _, cells in table.rows()}
    if flags not in ({"0"}, {"1"}):
        return None
    if flags == {"0"} and not hints.has_landmarks:
        hints.ask(
            f"{table.file}: the 0 in its first column marks photos that are not aligned. Align them with "
            f"`plsc dataset pack --landmarks {table.file}`, or give --label_column 3 to take them as they are"
        )
    return 2


def _all(table: Table, column: int, pattern: re.Pattern[str]) -> bool:
    return all(pattern.fullmatch(cells[column]) for _, cells in table.rows())


def _is_an_index(table: Table, column: int) -> bool:
    if not _all(table, column, _WHOLE_NUMBER):
        return False
    hashes = np.fromiter((hash(cells[column]) for _, cells in table.rows()), np.int64)
    return len(np.unique(hashes)) == len(hashes)
