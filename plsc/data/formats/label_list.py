"""The label-list layout: a path and a label on each line."""

import os
import re
import struct
from array import array
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from plsc.data import cameras, index_cache
from plsc.data.dataset import Hints, StoredDataset
from plsc.data.formats.pickles import BadPickle, as_image_bytes, load_plain_data
from plsc.data.formats.text_table import Table
from plsc.data.images.decoding import BrokenImage
from plsc.data.images.sources import ImageFiles, pack_paths
from plsc.data.labels import LabelReader, label_column
from plsc.data.splits import kept_splits, split_named
from plsc.errors import UserError

_SPLIT_HEADINGS = ("split", "subset", "evaluation_status")
_KINDS = re.compile(
    r"(?P<n>\+?\d+([.,]0*|(\.\d*)?e\+\d+)?)|(?P<f>[+-]?[\d.]+)|(?P<c>c(am(era)?)?[_-]?\d+(s\d+)?)|(?P<t>.*)",
    re.IGNORECASE,
)
# The lists that are known without a header. A row has a Path, whole numbers, other figures, cameras and text.
# Each has the label's column, and one column whose values must all differ or all be 0 or 1 alike.
_LAYOUTS = {
    "im2rec": ("nnP", 1, 0, "distinct"),
    "face2rec": ("nPn[nf]*", 2, 0, "flag"),
    "PaddleClas": ("P[nt]n", 1, 2, "distinct"),
    "re-identification": ("P[ntf]c", 1, 1, "any"),
}


class ListedImages(ImageFiles):
    def __init__(self, root: Path, file: Path, index: index_cache.Arrays) -> None:
        super().__init__(root, index["text"], index["bounds"])
        self._file, self._lines = file, index["lines"]

    def describe(self, index: int) -> str:
        return f"{self._file} line {self._lines[index]} ({super().describe(index)})"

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


def open_label_list(root: Path, file: Path, hints: Hints) -> StoredDataset:
    table = Table(file, [root, root.parent] if file.parent == root else [root], 1)
    kind = f"list {table.root} {hints}"
    index = index_cache.load_or_build(kind, lambda _: _index(table, hints), lists=[file])
    return StoredDataset.of_index(ListedImages(table.root, file, index), root.name, index)


def _index(table: Table, hints: Hints) -> index_cache.Arrays:
    labels, lines, (path_column,) = LabelReader(), array("q"), table.path_columns
    headings = [] if hints.earlier_rules else [heading.lower() for heading in table.header]
    split_column = next((at for at, heading in enumerate(headings) if heading in _SPLIT_HEADINGS), None)
    camera_column = next((at for at, heading in enumerate(headings) if heading in cameras.HEADINGS), None)
    column = _label_column(table, hints.label_column, split_column, camera_column)
    if not table.header and table.width == 3 and column == 1 and _known_layout(table) == "re-identification":
        camera_column = 2
    camera_column = None if camera_column == column else camera_column
    camera_numbers, junk = array("q"), []

    def split_of(cells: list[str]) -> str | None:
        return None if split_column is None else split_named([cells[split_column]])

    splits = (split_of(cells) for _, cells in table.rows())
    kept, left_out = kept_splits(table.file, Counter([None] if split_column is None else splits), "row(s)")

    def paths() -> Iterator[bytes]:
        for line, cells in table.rows():
            if split_of(cells) in kept:
                path = cells[path_column]
                label = os.path.dirname(os.path.normpath(path)) if column is None else cells[column]
                if label in ("", "."):
                    raise table.mistake(line, f"expected a path and a label, but {path[:100]!r} has no label")
                if camera_column is not None:
                    if label in (cameras.JUNK, f"{cameras.JUNK}.0"):
                        junk.append(line)
                        continue
                    if not cells[camera_column]:
                        raise table.mistake(line, f"{path[:100]!r} has no camera")
                    camera_numbers.append(cameras.camera_number(cells[camera_column]))
                labels.add(label)
                lines.append(line)
                yield os.fsencode(path)

    text, bounds = pack_paths(paths())
    if not lines:
        raise UserError(f"{table.file}: every identity is {cameras.JUNK}")
    left_out += [f"{len(junk):,} row(s) of identity {cameras.JUNK}"] * bool(junk)
    order, classes = labels.grouped(lambda row: f"{table.file} line {lines[row]}")
    classes |= {"cameras": np.asarray(camera_numbers)[order]} if camera_numbers else {}
    if (np.diff(order) != 1).any():
        view, starts, ends = text.data, bounds[order], bounds[order + 1]
        text, bounds = pack_paths(bytes(view[start:end]) for start, end in zip(starts, ends, strict=True))
    numbers = np.asarray(lines)[order].astype(np.min_scalar_type(lines[-1]))
    return {"text": text, "bounds": bounds, "lines": numbers, "left_out": np.array(left_out, str), **classes}


def _label_column(
    table: Table, asked: str | None, split_column: int | None, camera_column: int | None
) -> int | None:
    """None if the list has paths alone, whose folders are then the classes."""
    others = [
        column
        for column in table.other_columns
        if column != split_column and (asked or column != camera_column)
    ]
    if not others and not asked:
        return None
    column = label_column(asked, table.header, others)
    if column is None and not asked and not table.header and (layout := _known_layout(table)):
        column = _LAYOUTS[layout][1]
    if column is None:
        choices = " or ".join(repr(table.header[at]) if table.header else str(at + 1) for at in others)
        problem = f"column {asked} has no label" if asked else f"{len(others)} columns could be the label"
        raise UserError(
            f"{table.file} line {table.first_line}: {problem}; give --label_column {choices}. "
            "A name with spaces needs quotes, or tabs between the columns"
        )
    return column


def _known_layout(table: Table) -> str | None:
    shapes, hashes = set(), [array("q") for _ in range(3)]
    for _, cells in table.rows():
        kinds = [match.lastgroup or "" for match in map(_KINDS.fullmatch, cells) if match]
        shapes.add("".join("P" if at in table.path_columns else kind for at, kind in enumerate(kinds)))
        for seen, cell in zip(hashes, cells, strict=False):
            seen.append(hash(cell))
    for name, (shape, _, column, rule) in _LAYOUTS.items():
        distinct = np.unique(hashes[column]).tolist()
        holds = {"distinct": len(distinct) == len(hashes[0]), "flag": distinct in ([hash("0")], [hash("1")])}
        if all(re.fullmatch(shape, each) for each in shapes) and holds.get(rule, True):
            return name
    return None
