"""The rows that a reader yields, before any is chosen or any label becomes a class."""

import os
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# These are bit flags, because an image may have both roles.
QUERY = 1
GALLERY = 2


class Row(NamedTuple):
    """One image of a set. A field is empty if the set does not give it."""

    path: str  # The image's file, or its name in a shard.
    label: str
    split: str = ""
    camera: str = ""
    role: int = 0


class Column:
    """A text for each row. Each distinct text is kept once, and numbered in order of appearance."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.numbers: dict[str, int] = {}
        self._codes = array("i")
        for text in texts:
            self.add(text)

    def add(self, text: str) -> None:
        self._codes.append(self.numbers.setdefault(text, len(self.numbers)))

    @property
    def texts(self) -> list[str]:
        return list(self.numbers)

    @property
    def codes(self) -> np.ndarray:
        return np.asarray(self._codes)

    def mapped(self, function: Callable[[str], Any]) -> np.ndarray:
        """The function's value for each row."""
        return np.array(list(map(function, self.numbers)))[self.codes]

    def renamed(self, names: dict[str, str]) -> "Column":
        column = Column(map(names.__getitem__, self.numbers))
        column._codes = array("i", column.codes[self.codes].tobytes())
        return column

    def sizes(self) -> dict[str, int]:
        return dict(zip(self.numbers, np.bincount(self.codes).tolist(), strict=True))


class Rows:
    """All rows of a set. They are stored in columns, because a set can have tens of millions."""

    def __init__(self, source: Path, where: Callable[["Rows", int], str] | None = None) -> None:
        self.source = source
        self._where = where
        self.labels = Column()
        self.splits = Column()
        self.cameras = Column()
        self.roles = array("b")
        self.places: dict[str, array[int]] = defaultdict(lambda: array("q"))  # such as the line of each row
        self.spare: dict[str, Column] = {}  # Columns of few values that nothing has been declared for.
        self.left_out: list[str] = []
        self.assumed_label = ""  # The column of labels, if it was chosen only because there is no other.
        self.are_names = False  # No label is a slip or a missing value.
        self.are_folders = False  # The labels are the images' folders.
        self.known_splits: set[str] = set()  # Those of a named layout, which accounts for all the rest too.
        self._text = bytearray()
        self._bounds = array("q", [0])

    def __len__(self) -> int:
        return len(self.roles)

    def add(self, row: Row, /, **place: int) -> None:
        self._text += os.fsencode(row.path)
        self._bounds.append(len(self._text))
        self.labels.add(row.label)
        self.splits.add(row.split)
        self.cameras.add(row.camera)
        self.roles.append(row.role)
        for name, number in place.items():
            self.places[name].append(number)

    def encoded_path(self, row: int) -> bytes:
        return bytes(self._text[self._bounds[row] : self._bounds[row + 1]])

    def path(self, row: int) -> str:
        return os.fsdecode(self.encoded_path(row))

    def paths(self) -> Iterator[str]:
        return (os.fsdecode(bytes(self._text[start:end])) for start, end in pairwise(self._bounds))

    def has_in_a_path(self, word: str) -> bool:
        return re.search(word.encode(), self._text, re.IGNORECASE) is not None

    def where(self, row: int) -> str:
        return self._where(self, row) if self._where else os.path.join(self.source, self.path(row))
