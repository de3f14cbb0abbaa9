"""Labels as they were written, turned into classes."""

import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import compress

import numpy as np

from plsc.data import index_cache
from plsc.data.dataset import group_by_class
from plsc.data.hints import Hints, Use
from plsc.data.names import MAX_NAME_BYTES, text_labels, without_padding
from plsc.data.rows import Rows
from plsc.errors import UserError

_PLAIN_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]*|,0{1,2})?([eE][+-]?[0-9]{1,3})?")
_NUMERALS = re.compile(r"[0-9+\-\u2212.,'\s]+")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.000")
_MISSING = ("", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "-", "?")


def named_labels(names: Sequence[str], are_literal: bool = False) -> np.ndarray:
    """Labels for names that cannot be slips, such as folders' names. 0998 and 998 become one label."""
    if all(map(_PLAIN_NUMBER.fullmatch, names)):
        return np.array(list(map(int, names)), np.int64)
    labels = text_labels(names)
    if are_literal:
        return labels
    order = np.argsort(labels)
    _, first, spelling = np.unique(without_padding(labels[order]), return_index=True, return_inverse=True)
    return labels[order][first][spelling][np.argsort(order)]


def grouped(rows: Rows, kept: np.ndarray, hints: Hints) -> tuple[np.ndarray, index_cache.Arrays]:
    """The order that sorts the kept rows by class, and the classes. A gallery's labels stay text."""
    codes = rows.labels.codes[kept]
    uses = np.bincount(codes, minlength=len(rows.labels.numbers))
    spellings = list(compress(rows.labels.numbers, uses))
    try:
        if hints.use is Use.GALLERY:
            labels = text_labels(spellings if rows.are_names else _checked_names(spellings))
        elif rows.are_names:
            labels = named_labels(spellings, hints.literal_labels)
        else:
            labels = _interpret(spellings, uses[uses > 0], hints.literal_labels)
    except _BadLabel as error:
        label, cause = error.args
        place = rows.where(kept[np.argmax(codes == rows.labels.numbers[label])])
        raise UserError(f"{place}: label {label[:60]!r} {cause}") from None
    class_of_code = np.zeros(len(uses), np.int64)
    distinct, classes = np.unique(labels, return_inverse=True)
    class_of_code[uses > 0] = classes
    order, _, class_ends = group_by_class(class_of_code[codes])
    return order, {"labels": distinct, "class_ends": class_ends}


class _BadLabel(Exception):
    """The label and what is wrong with it."""


def _interpret(spellings: list[str], uses: np.ndarray, are_literal: bool) -> np.ndarray:
    """Numbers if most rows have one, so that a slip among them is caught; otherwise names."""
    numeric = np.array([bool(_NUMBER.fullmatch(text) or _NUMERALS.fullmatch(text)) for text in spellings])
    if 2 * uses[numeric].sum() > uses.sum():
        unclear = next(filter(_THOUSANDS.fullmatch, spellings), None)
        if unclear and any(text.isdigit() for text in spellings):
            readings = f"{unclear[:-4]} or {unclear.replace('.', '')}"
            raise _BadLabel(unclear, f"could be {readings}; write it without the decimal point")
        return np.array([_whole_number(text) for text in spellings], np.int64)
    return named_labels(_checked_names(spellings), are_literal)


def _checked_names(spellings: list[str]) -> list[str]:
    for text in spellings:
        if text in _MISSING or (text.startswith("-") and _NUMBER.fullmatch(text)):
            raise _BadLabel(text, "marks a missing label; give the row a label or remove it")
        if len(text.encode()) > MAX_NAME_BYTES:
            raise _BadLabel(text, f"is longer than {MAX_NAME_BYTES} bytes")
    return [" ".join(text.split()) for text in spellings]


def _whole_number(text: str) -> int:
    if not _NUMBER.fullmatch(text):
        raise _BadLabel(text, "is not a plain whole number, though most labels here are numbers")
    value = Decimal(text.replace(",", "."))
    if value < 0:
        raise _BadLabel(text, "is negative; give the row a label or remove it")
    if value >= 2**63:
        raise _BadLabel(text, "does not fit in 63 bits; put a letter before each label to make it a name")
    if value != int(value):
        raise _BadLabel(text, "is not a whole number; put a letter before each label to make it a name")
    if "e" in text.lower() and len(value.as_tuple().digits) < len(str(int(value))):
        raise _BadLabel(text, "may have been rounded by a spreadsheet; save it with all its digits")
    return int(value)
