"""A verification set: pairs of images, each marked as the same identity or not."""

import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from plsc.data.images.sources import ImageFiles, ImageSource
from plsc.errors import UserError

FOLDS = 10

Item = TypeVar("Item", bound=Hashable)


@dataclass(frozen=True, eq=False)
class PairSet:
    name: str
    images: ImageSource  # Each image once, however many pairs it is in.
    pairs: np.ndarray  # int64 [pairs, 2], indices into `images`, in the order of the file.
    same: np.ndarray  # bool [pairs]
    folds: int = FOLDS  # Runs of consecutive pairs, for cross-validation.

    def mixed(self) -> "PairSet":
        """If the list is sorted by kind, reorder it so that each fold has its share of both kinds."""
        if np.count_nonzero(np.diff(self.same)) >= self.folds - 1:
            return self
        places = np.where(self.same, np.cumsum(self.same), np.cumsum(~self.same)) - 1
        folds = places * self.folds // np.where(self.same, self.same.sum(), (~self.same).sum())
        order = np.argsort(folds, kind="stable")
        return replace(self, pairs=self.pairs[order], same=self.same[order])


class Pair(NamedTuple):
    place: str  # such as a file's line
    paths: Sequence[str]
    is_same: bool


def pairs_of_files(name: str, root: Path, pairs: Sequence[Pair], folds: int = FOLDS) -> PairSet:
    for pair in pairs:
        for path in pair.paths:
            if not os.path.isfile(root / path):  # Leaving the pair out would shift the folds.
                raise UserError(f"{pair.place}: {root / path} does not exist")
    distinct, numbers = number_distinct(path for pair in pairs for path in pair.paths)
    same = np.array([pair.is_same for pair in pairs])
    return PairSet(name, ImageFiles.of(distinct, root), numbers, same, folds).mixed()


def number_distinct(items: Iterable[Item]) -> tuple[list[Item], np.ndarray]:
    numbers: dict[Item, int] = {}
    pairs = np.array([numbers.setdefault(item, len(numbers)) for item in items], np.int64).reshape(-1, 2)
    return list(numbers), pairs
