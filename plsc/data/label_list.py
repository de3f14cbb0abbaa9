"""The label-list layout: a path and a label on each line."""

import os
import re
from array import array
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

import numpy as np

from plsc.data import index_cache
from plsc.data.dataset import StoredDataset, group_by_class
from plsc.data.decoding import BrokenImage, decode_image
from plsc.data.files import ImageFiles, pack_paths, unwrap_image, wrapped_value
from plsc.data.names import MAX_NAME_BYTES, ClassNames, text_labels
from plsc.data.table import read_rows
from plsc.errors import UserError

_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]*|,0{1,2})?([eE][+-]?[0-9]{1,3})?")
_NUMERALS = re.compile(r"[0-9+\-\u2212.,'\s]+")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.000")
_MISSING = ("nan", "NaN", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "-", "?")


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


def open_label_list(root: Path, file: Path, is_bin: bool) -> StoredDataset:
    index = index_cache.load_or_build(f"list {root}", [file], lambda: _build_index(root, file))
    images = ListedImages(root, file, index, is_bin)
    if is_bin:
        _refuse_plain_images(images)
    return StoredDataset(images, ClassNames.of(root.name, index["labels"]), index["class_ends"])


def _refuse_plain_images(images: ListedImages) -> None:
    try:
        decode_image(ImageFiles.read(images, 0))
    except BrokenImage:
        return
    raise UserError(f"is_bin is set, but {images.describe(0)} is an ordinary image; set is_bin to False")


def _build_index(root: Path, file: Path) -> index_cache.Arrays:
    codes: dict[str, int] = {}  # Each spelling of a label, numbered in order of appearance.
    row_codes, lines = array("q"), array("q")

    def paths() -> Iterator[bytes]:
        for line, (path,), label in read_rows(file, root, path_count=1):
            row_codes.append(codes.setdefault(label, len(codes)))
            lines.append(line)
            yield os.fsencode(path)

    text, bounds = pack_paths(paths())
    code_of_row = np.asarray(row_codes)
    try:
        labels = _interpret(list(codes), np.bincount(code_of_row))
    except _BadLabel as error:
        label, cause = error.args
        line = lines[row_codes.index(codes[label])]
        raise UserError(f"{file} line {line}: label {label[:60]!r} {cause}") from None
    distinct, class_of_code = np.unique(labels, return_inverse=True)
    order, _, class_ends = group_by_class(class_of_code[code_of_row])
    if (np.diff(order) != 1).any():
        view, starts, ends = text.data, bounds[order], bounds[order + 1]
        text, bounds = pack_paths(bytes(view[start:end]) for start, end in zip(starts, ends, strict=True))
    line_numbers = np.asarray(lines)[order].astype(np.min_scalar_type(lines[-1]))
    return {
        "text": text,
        "bounds": bounds,
        "lines": line_numbers,
        "labels": distinct,
        "class_ends": class_ends,
    }


class _BadLabel(Exception):
    """The label and what is wrong with it."""


def _interpret(spellings: list[str], uses: np.ndarray) -> np.ndarray:
    """Numbers if most rows have one, so that a slip among them is caught; otherwise names."""
    numeric = np.array([bool(_NUMBER.fullmatch(text) or _NUMERALS.fullmatch(text)) for text in spellings])
    if 2 * uses[numeric].sum() > uses.sum():
        if any(text.isdigit() for text in spellings):
            for text in filter(_THOUSANDS.fullmatch, spellings):
                raise _BadLabel(
                    text, f"could be {text[:-4]} or {text.replace('.', '')}; write it without the point"
                )
        return np.array([_whole_number(text) for text in spellings], np.int64)
    for text in spellings:
        if text in _MISSING or (text.startswith("-") and _NUMBER.fullmatch(text)):
            raise _BadLabel(text, "marks a missing label; give the row a label or remove it")
        if len(text.encode()) > MAX_NAME_BYTES:
            raise _BadLabel(text, f"is longer than {MAX_NAME_BYTES} bytes")
    return text_labels([" ".join(text.split()) for text in spellings])


def _whole_number(text: str) -> int:
    if not _NUMBER.fullmatch(text):
        raise _BadLabel(text, "is not a plain whole number, though most labels here are numbers")
    value = Decimal(text.replace(",", "."))
    if value < 0:
        raise _BadLabel(text, "is negative")
    if value >= 2**63:
        raise _BadLabel(text, "does not fit in 63 bits; put a letter before each label to make it a name")
    if value != int(value):
        raise _BadLabel(text, "is not a whole number")
    if "e" in text.lower() and len(value.as_tuple().digits) < len(str(int(value))):
        raise _BadLabel(text, "may have been rounded by a spreadsheet; save it with all its digits")
    return int(value)
