"""Verification sets: InsightFace's .bin, LFW's pairs.txt, plain pair lists and generated pairs."""

import os
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import TypeVar

import numpy as np

from plsc.data.files import ImageFiles
from plsc.data.generated import GENERATED, GeneratedImages
from plsc.data.lfw_pairs import FOLDS, SNIFFED_LINES, Rows, is_lfw, read_lfw
from plsc.data.opening import Paths, as_paths
from plsc.data.pickles import MAX_PICKLE_BYTES, BadPickle, as_image_bytes, as_list, load_plain_data
from plsc.data.sources import ImageSource
from plsc.data.table import LIST_SUFFIXES, count_paths, find_root, read_lines, read_rows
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


class _PickledImages(ImageSource):
    def __init__(self, file: Path, encoded: list[bytes], places: np.ndarray) -> None:
        self._file, self._encoded, self._places = file, encoded, places

    def __len__(self) -> int:
        return len(self._encoded)

    def read(self, index: int) -> bytes:
        return self._encoded[index]

    def describe(self, index: int) -> str:
        return f"{self._file} image {np.argmax(self._places.ravel() == index)}"


def open_pairs(data_dir: Paths | None, name: str) -> PairSet:
    """The verification set `name` in `data_dir` (one folder or several), or the file that `name` is."""
    if name == GENERATED:
        return _generated_pairs()
    if file := find_pairs(data_dir, name):
        return read_pairs(file, name, _folders(data_dir))
    where = ", ".join(map(str, _folders(data_dir))) or "data_dir, which is not set"
    raise UserError(
        f"val_targets: no verification set {name!r} in {where}; "
        f"expected {name}.bin, {name}.txt, {name}/pairs.txt, or a folder {name} of classes"
    )


def find_pairs(data_dir: Paths | None, name: str) -> Path | None:
    folders = _folders(data_dir)
    spellings = [f"{name}{ending}" for ending in ("", ".bin", *LIST_SUFFIXES, "/pairs.txt")]
    candidates = [folder / spelling for folder in folders for spelling in spellings]
    candidates += [folder / "pairs.txt" for folder in folders if name in ("lfw", folder.resolve().name)]
    candidates += [each for path in as_paths(name) for each in (path, path / "pairs.txt")]
    listed = [folder / name / "label.txt" for folder in (*folders, Path())]  # as PLSC 2.4 keeps them
    return next(filter(_is_file, chain(candidates, filter(holds_pairs, listed))), None)


def _folders(data_dir: Paths | None) -> list[Path]:
    return [folder.parent if folder.is_file() else folder for folder in as_paths(data_dir)]


def _is_file(path: Path) -> bool:
    """A folder that may not be entered is an error, and not a reason to look elsewhere."""
    return len(os.fsencode(path.name)) < 256 and path.is_file()


def holds_pairs(file: Path) -> bool:
    """Whether `file` is a verification set, as opposed to a training set."""
    if not os.path.isfile(file) or file.suffix.lower() not in (".bin", *LIST_SUFFIXES):
        return False
    if file.suffix.lower() == ".bin" or is_lfw(file):
        return True
    counts = [count_paths(line) for _, line in islice(read_lines(file), SNIFFED_LINES)]
    # Only its name tells CALFW's list from a label list.
    return counts.count(2) > counts.count(1) or ("pairs" in file.stem.lower() and 1 in counts)


def read_pairs(file: Path, name: str, folders: Sequence[Path] = ()) -> PairSet:
    """A list's images are beside it, or else in one of `folders`, or in the folder above it."""
    folders, folds = [file.parent, *folders, file.absolute().parent.parent], FOLDS
    try:
        if file.suffix.lower() == ".bin":
            return _read_bin(file, name)
        if is_lfw(file):
            root, rows, folds = read_lfw(file, folders)
        else:
            root = find_root(file, folders)
            rows = (_calfw_rows if _is_two_lines_a_pair(file) else _plain_rows)(file, root)
    except OSError as error:
        raise UserError(f"{error.filename or file}: {error.strerror}") from None
    for line, paths, _ in rows:
        for path in paths:
            if not os.path.isfile(root / path):  # Leaving the pair out would shift the folds.
                raise UserError(f"{file} line {line}: {root / path} does not exist")
    distinct, pairs = _number_distinct(path for _, paths, _ in rows for path in paths)
    return PairSet(name, ImageFiles.of(distinct, root), pairs, np.array([row[2] for row in rows]), folds)


def _number_distinct(items: Iterable[Item]) -> tuple[list[Item], np.ndarray]:
    numbers: dict[Item, int] = {}
    pairs = np.array([numbers.setdefault(item, len(numbers)) for item in items], np.int64).reshape(-1, 2)
    return list(numbers), pairs


def _read_bin(file: Path, name: str) -> PairSet:
    if file.stat().st_size > MAX_PICKLE_BYTES:
        raise UserError(
            f"{file} is above the limit of {MAX_PICKLE_BYTES >> 30} GiB for a .bin; use a pair list"
        )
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


def _plain_rows(file: Path, root: Path) -> Rows:
    rows: Rows = []
    for line, paths, answer in read_rows(file, root, path_count=2):
        same = bool(_SAME.fullmatch(answer))
        if not same and not _DIFFERENT.fullmatch(answer):
            raise UserError(f"{file} line {line}: expected 1 (same) or 0 (different), found {answer[:60]!r}")
        rows.append((line, paths, same))
    return rows


def _is_two_lines_a_pair(file: Path) -> bool:
    counts = [count_paths(line) for _, line in islice(read_lines(file), SNIFFED_LINES)]
    return counts.count(1) > counts.count(2)


def _calfw_rows(file: Path, root: Path) -> Rows:
    """CALFW and CPLFW: two lines of `image fold` make a pair, and fold 0 means different people."""
    lines = list(read_rows(file, root, path_count=1))
    kinds: dict[bool, list[tuple[int, int, list[str]]]] = {True: [], False: []}
    for first, second in zip_longest(lines[::2], lines[1::2]):
        line, paths, fold = first
        if not second or fold != second[2] or not fold.isdecimal():
            raise UserError(
                f"{file} line {line}: expected two paths and 1 or 0, or two lines of a path and the same fold"
            )
        kinds[int(fold) > 0].append((int(fold), line, paths + second[1]))
    # All the same pairs may come first. Each fold gets its tenth of both kinds.
    shares = [
        (at * FOLDS // len(pairs), line, paths, same)
        for same, pairs in kinds.items()
        for at, (_, line, paths) in enumerate(sorted(pairs))
    ]
    return [(line, paths, same) for _, line, paths, same in sorted(shares)]


def _generated_pairs() -> PairSet:
    """For each identity that training never sees, one pair with itself and one with the next."""
    images = GeneratedImages("validation", _GENERATED_IDENTITIES, images_per_class=2)
    first = np.arange(0, len(images), 2)
    pairs = np.stack([first, first + 1, first, (first + 3) % len(images)], axis=1).reshape(-1, 2)
    return PairSet(GENERATED, images, pairs, np.arange(len(pairs)) % 2 == 0)
