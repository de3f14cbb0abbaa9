"""Which column of a list holds the label, where there are several beside the path."""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

LABEL_HEADINGS = ("label", "class", "class_id", "identity", "person", "same", "issame", "is_same")

_WHOLE = re.compile(r"[+-]?[0-9]+([.,]0*|(\.[0-9]*)?[eE]\+[0-9]+)?")
_FRACTION = re.compile(r"[+-]?[0-9]*\.[0-9]+")
_CAMERA = re.compile(r"c(am(era)?)?[_-]?[0-9]+(s[0-9]+)?", re.IGNORECASE)

# A column's cells in the whole file. The first rows alone mislead: they may all be of one class, or of none
# twice.
Column = Callable[[int], Iterator[str]]


def named_column(asked: str | None, header: Sequence[str], candidates: Sequence[int]) -> int | None:
    """The one that `asked` gives by number or heading, or else the only one, or one with a usual heading."""
    if asked and asked.isdecimal():
        return int(asked) - 1 if int(asked) - 1 in candidates else None
    if not asked and len(candidates) == 1:
        return candidates[0]
    headings = (asked.lower(),) if asked else LABEL_HEADINGS
    named = [column for column in candidates if column < len(header) and header[column].lower() in headings]
    return named[0] if len(named) == 1 else None


def known_column(rows: Sequence[Sequence[str]], path_column: int, column: Column) -> int | None:
    """The label's place in a list without a header, if a known tool writes lists of that shape."""
    kinds = [_kind(cells) for cells in zip(*rows, strict=True)]
    shape = "".join("P" if at == path_column else kind for at, kind in enumerate(kinds))
    if re.fullmatch("P[nt]f+", shape):  # then scores or coordinates
        return 1
    if re.fullmatch("P[nt]cf*", shape) and not _never_repeats(column(1)):  # then a camera
        return 1
    if re.fullmatch("P[nt]n", shape) and _never_repeats(column(2)):  # PaddleClas: then an id
        return 1
    if shape == "nnP" and _never_repeats(column(0)):  # im2rec: an index first
        return 1
    if re.fullmatch("nPn[nf]*", shape) and set(column(0)) in (
        {"0"},
        {"1"},
    ):  # face2rec: whether it is aligned
        return 2
    return None


def are_columns(values: Sequence[str], in_whole_file: Iterator[str]) -> bool:
    """Whether the words after the paths are columns, like `7 c2`, and not one name, like `Person 7`."""
    rows = [value.split() for value in values]
    if len({len(words) for words in rows}) != 1 or len(rows[0]) < 2:
        return False
    first, *_, last = map(_kind, zip(*rows, strict=True))
    if first == "n" or last in "cf":
        return True
    return last == "n" and any(value.split()[:1] != rows[0][:1] for value in in_whole_file)


def _kind(cells: Sequence[str]) -> str:
    """n for whole numbers, f for fractions, c for cameras and t for other text."""
    whole, fractions = (sum(bool(kind.fullmatch(cell)) for cell in cells) for kind in (_WHOLE, _FRACTION))
    if 2 * whole > len(cells):
        return "n"
    return "f" if 2 * fractions > len(cells) else "c" if all(map(_CAMERA.fullmatch, cells)) else "t"


def _never_repeats(cells: Iterator[str]) -> bool:
    hashes = np.fromiter(map(hash, cells), np.int64)
    return len(np.unique(hashes)) == len(hashes)
