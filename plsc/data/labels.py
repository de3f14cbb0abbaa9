"""Labels as they were written, turned into classes."""

import re
from array import array
from collections.abc import Callable
from decimal import Decimal

import numpy as np

from plsc.data import index_cache
from plsc.data.dataset import group_by_class
from plsc.data.names import MAX_NAME_BYTES, text_labels
from plsc.errors import UserError

_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]*|,0{1,2})?([eE][+-]?[0-9]{1,3})?")
_NUMERALS = re.compile(r"[0-9+\-\u2212.,'\s]+")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.000")
_MISSING = ("", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "-", "?")


class LabelReader:
    """Takes each image's label in turn."""

    def __init__(self) -> None:
        self._codes: dict[str, int] = {}  # Each spelling, numbered in order of appearance.
        self._row_codes = array("q")

    def add(self, label: str) -> None:
        self._row_codes.append(self._codes.setdefault(label, len(self._codes)))

    def grouped(self, where: Callable[[int], str]) -> tuple[np.ndarray, index_cache.Arrays]:
        """The order that sorts the images by class, and the classes. `where` names an image."""
        code_of_row = np.asarray(self._row_codes)
        try:
            labels = _interpret(list(self._codes), np.bincount(code_of_row))
        except _BadLabel as error:
            label, cause = error.args
            place = where(self._row_codes.index(self._codes[label]))
            raise UserError(f"{place}: label {label[:60]!r} {cause}") from None
        distinct, class_of_code = np.unique(labels, return_inverse=True)
        order, _, class_ends = group_by_class(class_of_code[code_of_row])
        return order, {"labels": distinct, "class_ends": class_ends}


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
