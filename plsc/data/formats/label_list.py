"""Label lists: a path and a label on each line."""

import os
import struct
from collections.abc import Sequence
from pathlib import Path

from plsc.data import index_cache
from plsc.data.choosing import index_of
from plsc.data.columns import Columns
from plsc.data.dataset import StoredDataset
from plsc.data.formats.folders import label_by_folders
from plsc.data.formats.pickles import BadPickle, as_image_bytes, load_plain_data
from plsc.data.formats.text_table import Table, open_table
from plsc.data.formats.tool_lists import declared_columns
from plsc.data.hints import Hints, Use
from plsc.data.images.decoding import BrokenImage
from plsc.data.images.sources import ImageFiles
from plsc.data.rows import Column, Rows

_ADVICE = "Give the folder that the paths start from as the dataset, and the list as --label_file"
_VALIDATION_ADVICE = "Give the folder that the paths start from as --data_dir, or in training as --val_dir"


class ListedImages(ImageFiles):
    def __init__(self, root: Path, files: Sequence[Path], index: index_cache.Arrays) -> None:
        super().__init__(root, index["text"], index["bounds"])
        self._files = files
        self._lists = index["list"]
        self._lines = index["line"]

    def describe(self, index: int) -> str:
        return f"{self._files[self._lists[index]]} line {self._lines[index]} ({super().describe(index)})"

    def read(self, index: int) -> bytes:
        content = super().read(index)
        value = _wrapped_value(content)
        try:
            return content if value is None else as_image_bytes(load_plain_data(value))
        except BadPickle as error:
            raise BrokenImage(str(error)) from None


def _wrapped_value(content: bytes) -> bytes | None:
    """The value of an `is_bin` file (key length, key, value length, value), or None for any other file."""
    start = 8 + int.from_bytes(content[:4], "little")
    if start > len(content) or struct.unpack_from("<I", content, start - 4)[0] != len(content) - start:
        return None
    return content[start:]


def open_label_lists(
    place: Path, roots: Sequence[Path], files: Sequence[Path], hints: Hints
) -> StoredDataset:
    """Several lists are one set, whose labels they share. The paths start from one of `roots`."""
    advice = _VALIDATION_ADVICE if hints.use is Use.VALIDATION else _ADVICE
    first = open_table(files[0], roots, 1, advice)
    tables = [first, *(open_table(file, [first.root], 1, advice) for file in files[1:])]
    index = index_cache.load_or_build(
        f"list {first.root} {hints} {len(files)}",
        lambda _: index_of(_rows(tables, hints), hints),
        lists=files,
    )
    return StoredDataset.of_index(ListedImages(first.root, files, index), place.name, index)


def _rows(tables: Sequence[Table], hints: Hints) -> Rows:
    def where(rows: Rows, row: int) -> str:
        return f"{tables[rows.places['list'][row]].file} line {rows.places['line'][row]}"

    rows = Rows(tables[0].file, where)
    for number, table in enumerate(tables):
        if (table.width, table.header) != (tables[0].width, tables[0].header):
            raise table.mistake(table.first_line, f"its columns are not those of {tables[0].file}")
        columns = _columns(table, hints)
        for line, cells in table.rows():
            columns.watch_spare(rows, cells)
            rows.add(columns.row(cells[table.path_columns[0]], cells), list=number, line=line)
    rows.assumed_label = columns.assumed_label
    if columns.label is None and not hints.asks:
        rows.labels = Column(os.path.dirname(os.path.normpath(path)) for path in rows.paths())
    elif columns.label is None:
        label_by_folders(rows, hints)
    return rows


def _columns(table: Table, hints: Hints) -> Columns:
    place = f"{table.file} line {table.first_line}"
    among, hints = declared_columns(table, hints)
    return Columns(place, table.header, among, hints)
