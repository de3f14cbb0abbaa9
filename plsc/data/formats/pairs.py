"""Verification sets: InsightFace's .bin, LFW's pairs.txt, plain pair lists and generated pairs."""

import os
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import TypeVar

import numpy as np

from plsc.data.formats.generated import GENERATED, GeneratedImages
from plsc.data.formats.lfw_pairs import FOLDS, Rows, is_lfw, read_lfw
from plsc.data.formats.pickles import MAX_PICKLE_BYTES, BadPickle, as_image_bytes, as_list, load_plain_data
from plsc.data.formats.text_table import LIST_SUFFIXES, Table, count_paths
from plsc.data.images.sources import ImageFiles, ImageSource
from plsc.data.labels import label_column
from plsc.declarations.values import PathNames, as_paths
from plsc.errors import UserError

_GENERATED_IDENTITIES = 600
_SAME = re.compile(r"true|same|yes|\+?1([.,]0*)?(e[+-]?0+)?", re.IGNORECASE)
_DIFFERENT = re.compile(r"false|different|no|(\+?0|-1)([.,]0*)?(e[+-]?0+)?", re.IGNORECASE)

Item = TypeVar("Item", bound=Hashable)


@dataclass(frozen=True, eq=False)
class PairSet:
    name: str
    images: ImageSource  # Each image once, however many pairs it is in.
    pairs: np.ndarray  # int64 [pairs, 2], indices into `images`, in the order of the file.
    same: np.ndarray  # bool [pairs]
    folds: int = FOLDS  # Runs of consecutive pairs, for cross-validation.

    def mixed(self) -> "PairSet":
        """If the list is sorted by kind, with each fold given its share of both kinds."""
        if np.count_nonzero(np.diff(self.same)) >= self.folds - 1:
            return self
        places = np.where(self.same, np.cumsum(self.same), np.cumsum(~self.same)) - 1
        folds = places * self.folds // np.where(self.same, self.same.sum(), (~self.same).sum())
        order = np.argsort(folds, kind="stable")
        return replace(self, pairs=self.pairs[order], same=self.same[order])


class _PickledImages(ImageSource):
    def __init__(self, file: Path, encoded: list[bytes], places: np.ndarray) -> None:
        self._file, self._encoded, self._places = file, encoded, places

    def __len__(self) -> int:
        return len(self._encoded)

    def read(self, index: int) -> bytes:
        return self._encoded[index]

    def describe(self, index: int) -> str:
        return f"{self._file} image {np.argmax(self._places.ravel() == index)}"


class NoSuchSet(UserError):
    """There is no file for a verification set, as opposed to a bad one."""


def open_pairs(data_dir: PathNames | None, name: str, column: str | None = None) -> PairSet:
    """The verification set `name` in `data_dir` (one folder or several), or the file that `name` is."""
    if name == GENERATED:
        return _generated_pairs()
    if file := find_pairs(data_dir, name):
        return read_pairs(file, name, folders_of(data_dir), column)
    where = ", ".join(map(str, folders_of(data_dir))) or "data_dir, which is not set"
    raise NoSuchSet(
        f"val_targets: no verification set {name!r} in {where}; "
        f"expected {name}.bin, {name}.txt, {name}/pairs.txt, or a folder {name} of classes"
    )


def find_pairs(data_dir: PathNames | None, name: str) -> Path | None:
    folders = folders_of(data_dir)
    spellings = [f"{name}{ending}" for ending in ("", ".bin", *LIST_SUFFIXES, "/pairs.txt")]
    candidates = [folder / spelling for folder in folders for spelling in spellings]
    candidates += [folder / "pairs.txt" for folder in folders if name in ("lfw", folder.resolve().name)]
    candidates += [each for path in as_paths(name) for each in (path, path / "pairs.txt")]
    listed = [folder / name / "label.txt" for folder in (*folders, Path())]  # as PLSC 2.4 keeps them
    return next(filter(holds_pairs, chain(candidates, listed)), None)


def folders_of(data_dir: PathNames | None) -> list[Path]:
    return [folder.parent if folder.is_file() else folder for folder in as_paths(data_dir)]


def holds_pairs(file: Path) -> bool:
    """Whether `file` is a verification set. Only its name tells CALFW's list from a label list."""
    # Not os.path.isfile: a folder that may not be entered is an error, and not a reason to look elsewhere.
    suffix = file.suffix.lower()
    if suffix not in (".bin", *LIST_SUFFIXES) or len(os.fsencode(file.name)) > 255 or not file.is_file():
        return False
    return suffix == ".bin" or "pairs" in file.stem.lower() or count_paths(file) == 2 or is_lfw(file)


def read_pairs(file: Path, name: str, folders: Sequence[Path] = (), column: str | None = None) -> PairSet:
    """A list's images are beside it, or else in one of `folders`, or in the folder above it."""
    folders, folds = [file.parent, *folders, file.absolute().parent.parent], FOLDS
    if file.suffix.lower() == ".bin":
        return _read_bin(file, name).mixed()
    if is_lfw(file):
        root, rows, folds = read_lfw(file, folders)
    else:
        table = Table(file, folders, 1 if count_paths(file) == 1 else 2)
        root, rows = table.root, _plain_rows(table, column) if table.path_columns[1:] else _calfw_rows(table)
    for line, paths, _ in rows:
        for path in paths:
            if not os.path.isfile(root / path):  # Leaving the pair out would shift the folds.
                raise UserError(f"{file} line {line}: {root / path} does not exist")
    distinct, pairs = _number_distinct(path for _, paths, _ in rows for path in paths)
    same = np.array([row[2] for row in rows])
    return PairSet(name, ImageFiles.of(distinct, root), pairs, same, folds).mixed()


def _number_distinct(items: Iterable[Item]) -> tuple[list[Item], np.ndarray]:
    numbers: dict[Item, int] = {}
    pairs = np.array([numbers.setdefault(item, len(numbers)) for item in items], np.int64).reshape(-1, 2)
    return list(numbers), pairs


def _read_bin(file: Path, name: str) -> PairSet:
    if file.stat().st_size > MAX_PICKLE_BYTES:
        raise UserError(f"{file} is above the limit of {MAX_PICKLE_BYTES >> 30} GiB; use a pair list")
    try:
        content = as_list(load_plain_data(file.read_bytes()))
        if len(content) != 2:
            raise BadPickle("the pickle does not hold (images, issame)")
        images, same = map(as_list, content)
        if not same or len(images) != 2 * len(same):
            raise BadPickle(f"{len(images)} images do not make {len(same)} pairs" if same else "no pairs")
        if not all(isinstance(answer, int | float) and answer in (0, 1) for answer in same):
            raise BadPickle("issame holds something other than true and false")
        objects = {id(image): image for image in images}  # A pickle can name one object many times.
        encoded = {key: as_image_bytes(image) for key, image in objects.items()}
    except BadPickle as error:
        raise UserError(f"{file}: {error}") from None
    distinct, pairs = _number_distinct(encoded[id(image)] for image in images)
    return PairSet(name, _PickledImages(file, distinct, pairs), pairs, np.array(same, bool))


def _plain_rows(table: Table, asked: str | None) -> Rows:
    others, rows = table.other_columns, Rows()
    column = label_column(asked if len(others) > 1 else None, table.header, others)
    if column is None:
        choices = " or ".join(str(at + 1) for at in others)
        advice = f"give the column of the answer as --label_column {choices}" if others else "add the answer"
        raise table.mistake(table.first_line, f"expected two paths and 1 or 0; {advice}")
    for line, cells in table.rows():
        same = bool(_SAME.fullmatch(cells[column]))
        if not same and not _DIFFERENT.fullmatch(cells[column]):
            raise table.mistake(line, f"expected 1 (same) or 0 (different), found {cells[column][:60]!r}")
        rows.append((line, [cells[at] for at in table.path_columns], same))
    return rows


def _calfw_rows(table: Table) -> Rows:
    """CALFW and CPLFW: two lines of `image fold` make a pair, and fold 0 means different people."""
    lines, rows = list(table.rows()), []
    for (line, first), (_, second) in zip_longest(lines[::2], lines[1::2], fillvalue=(0, [""])):
        if first[1:] != second[1:] or len(first) != 2 or not first[1].isdecimal():
            raise table.mistake(
                line, "expected two paths and 1 or 0, or two lines of a path and the same fold"
            )
        rows.append((int(first[1]) == 0, int(first[1]), line, [first[0], second[0]]))
    return [(line, paths, not different) for different, _, line, paths in sorted(rows)]


def _generated_pairs() -> PairSet:
    """For each identity that training never sees, one pair with itself and one with the next."""
    images = GeneratedImages("validation", _GENERATED_IDENTITIES, images_per_class=2)
    first = np.arange(0, len(images), 2)
    pairs = np.stack([first, first + 1, first, (first + 3) % len(images)], axis=1).reshape(-1, 2)
    return PairSet(GENERATED, images, pairs, np.arange(len(pairs)) % 2 == 0)
