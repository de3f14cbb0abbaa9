"""The label-list layout: a path and a label on each line."""

import os
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from plsc.data import index_cache
from plsc.data.dataset import StoredDataset
from plsc.data.decoding import BrokenImage, decode_image
from plsc.data.files import ImageFiles, pack_paths, unwrap_image, wrapped_value
from plsc.data.labels import LabelReader
from plsc.data.names import ClassNames
from plsc.data.table import find_root, read_rows
from plsc.errors import UserError


class ListedImages(ImageFiles):
    def __init__(self, root: Path, file: Path, index: index_cache.Arrays, is_bin: bool) -> None:
        super().__init__(root, index["text"], index["bounds"])
        self._file = file
        self._lines = index["lines"]
        self._is_bin = is_bin

    def describe(self, index: int) -> str:
        return f"{self._file} line {self._lines[index]} ({super().describe(index)})"

    def read(self, index: int) -> bytes:
        content = super().read(index)
        return unwrap_image(content) if self._is_bin or wrapped_value(content) else content


def open_label_list(root: Path, file: Path, is_bin: bool, label_column: str | None = None) -> StoredDataset:
    start = find_root(file, [root, root.parent] if file.parent == root else [root])
    kind = f"list {start} {label_column}"
    index = index_cache.load_or_build(kind, lambda: _build_index(start, file, label_column), lists=[file])
    images = ListedImages(start, file, index, is_bin)
    if is_bin:
        _refuse_plain_images(images)
    return StoredDataset(images, ClassNames.of(root.name, index["labels"]), index["class_ends"])


def _refuse_plain_images(images: ListedImages) -> None:
    try:
        decode_image(ImageFiles.read(images, 0))
    except BrokenImage:
        return
    raise UserError(f"is_bin is set, but {images.describe(0)} is an ordinary image; set is_bin to False")


def _build_index(root: Path, file: Path, label_column: str | None) -> index_cache.Arrays:
    labels, lines = LabelReader(), array("q")

    def paths() -> Iterator[bytes]:
        for line, (path,), label in read_rows(file, root, 1, label_column):
            labels.add(label)
            lines.append(line)
            yield os.fsencode(path)

    text, bounds = pack_paths(paths())
    order, classes = labels.grouped(lambda row: f"{file} line {lines[row]}")
    if (np.diff(order) != 1).any():
        view, starts, ends = text.data, bounds[order], bounds[order + 1]
        text, bounds = pack_paths(bytes(view[start:end]) for start, end in zip(starts, ends, strict=True))
    line_numbers = np.asarray(lines)[order].astype(np.min_scalar_type(lines[-1]))
    return {"text": text, "bounds": bounds, "lines": line_numbers, **classes}
