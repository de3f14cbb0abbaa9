"""Labels as they were written, turned into classes."""

import re
from array import array
from collections.abc import Callable, Sequence
from decimal import Decimal

import numpy as np

from plsc.data import index_cache
from plsc.data.dataset import group_by_class
from plsc.data.names import MAX_NAME_BYTES, text_labels, without_padding
from plsc.errors import UserError

LABEL_HEADINGS = ("label", "class", "class_id", "identity", "person", "same", "issame", "is_same")

_PLAIN_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]*|,0{1,2})?([eE][+-]?[0-9]{1,3})?")
_NUMERALS = re.compile(r"[0-9+\-\u2212.,'\s]+")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.000")
_MISSING = ("", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "-", "?")


def label_column(asked: str | None, header: Sequence[str], candidates: Sequence[int]) -> int | None:
    """The one that `asked` gives by number or heading, or else one with a usual heading, or the only one."""
    if asked and asked.isdecimal():
        return int(asked) - 1 if int(asked) - 1 in candidates else None
    headings = (asked.lower(),) if asked else LABEL_HEADINGS
    named = [column for column in candidates if column < len(header) and header[column].lower() in headings]
    found = named if named or asked else candidates
    return found[0] if len(found) == 1 else None


def named_labels(names: Sequence[str]) -> np.ndarray:
    """Names that are what they say, such as folders'. Spellings of one number, 0998 and 998, become one."""
    if all(map(_PLAIN_NUMBER.fullmatch, names)):
        return np.array(list(map(int, names)), np.int64)
    labels = text_labels(names)
    order = np.argsort(labels)
    _, first, spelling = np.unique(without_padding(labels[order]), return_index=True, return_inverse=True)
    return labels[order][first][spelling][np.argsort(order)]


class LabelReader:
    """Takes each image's label in turn."""

    def __init__(self) -> None:
        self._codes: dict[str, int] = {}  # Each spelling, numbered in order of appearance.
        self._row_codes = array("q")
        self.are_names = False  # The file says that they are names, so none is a slip or a missing value.

    def add(self, label: str) -> None:
        self._row_codes.append(self._codes.setdefault(label, len(self._codes)))

    def grouped(self, where: Callable[[int], str]) -> tuple[np.ndarray, index_cache.Arrays]:
        """The order that sorts the images by class, and the classes. `where` names an image."""
        code_of_row, spellings = np.asarray(self._row_codes), list(self._codes)
        try:
            uses = np.bincount(code_of_row)
            labels = named_labels(spellings) if self.are_names else _interpret(spellings, uses)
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
                    text,
                    f"could be {text[:-4]} or {text.replace('.', '')}; write it without the decimal point",
                )
        return np.array([_whole_number(text) for text in spellings], np.int64)
    for text in spellings:
        if text in _MISSING or (text.startswith("-") and _NUMBER.fullmatch(text)):
            raise _BadLabel(text, "marks a missing label; give the row a label or remove it")
        if len(text.encode()) > MAX_NAME_BYTES:
            raise _BadLabel(text, f"is longer than {MAX_NAME_BYTES} bytes")
    return named_labels([" ".join(text.split()) for text in spellings])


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
