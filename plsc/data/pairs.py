"""Verification sets: InsightFace's .bin, LFW's pairs.txt, plain pair lists and generated pairs."""

import os
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from plsc.data.decoding import IMAGE_SUFFIXES
from plsc.data.files import ImageFiles
from plsc.data.generated import GENERATED, GeneratedImages
from plsc.data.opening import Paths, as_paths
from plsc.data.pickles import MAX_PICKLE_BYTES, BadPickle, as_image_bytes, as_list, load_plain_data
from plsc.data.sources import ImageSource
from plsc.data.table import LIST_SUFFIXES, count_paths, locate, read_lines, read_rows
from plsc.errors import UserError

FOLDS = 10
_SNIFFED_LINES = 20
_GENERATED_IDENTITIES = 600
_SAME = re.compile(r"true|same|yes|\+?1([.,]0*)?(e[+-]?0+)?", re.IGNORECASE)
_DIFFERENT = re.compile(r"false|different|no|(\+?0|-1)([.,]0*)?(e[+-]?0+)?", re.IGNORECASE)
_LFW_HEADER = re.compile(r"\s*([0-9]{1,9})(?:[\s,;]+([0-9]{1,9}))?[\s,;]*")
_LFW_ROW = re.compile(r"\s*(\D.*?)[\s,;]+([0-9]{1,9})[\s,;]+(?:(\D.*?)[\s,;]+)?([0-9]{1,9})[\s,;]*")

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
    folders = [folder.parent if folder.is_file() else folder for folder in as_paths(data_dir)]
    spellings = [f"{name}{ending}" for ending in ("", ".bin", *LIST_SUFFIXES, "/pairs.txt")]
    candidates = [folder / spelling for folder in folders for spelling in spellings]
    candidates += [folder / "pairs.txt" for folder in folders if name in ("lfw", folder.resolve().name)]
    for file in (*candidates, *as_paths(name)):
        if os.path.isfile(file):
            return read_pairs(file, name)
    where = ", ".join(map(str, folders)) or "data_dir, which is not set"
    raise UserError(
        f"val_targets: no verification set {name!r} in {where}; "
        f"expected {name}.bin, {name}.txt or {name}/pairs.txt"
    )


def holds_pairs(file: Path) -> bool:
    """Whether `file` is a verification set, as opposed to a training set."""
    if not os.path.isfile(file) or file.suffix.lower() not in (".bin", *LIST_SUFFIXES):
        return False
    if file.suffix.lower() == ".bin" or _is_lfw(file):
        return True
    counts = [count_paths(line) for _, line in islice(read_lines(file), _SNIFFED_LINES)]
    return counts.count(2) > counts.count(1)


def read_pairs(file: Path, name: str) -> PairSet:
    try:
        if file.suffix.lower() == ".bin":
            return _read_bin(file, name)
        rows, folds = _lfw_rows(file) if _is_lfw(file) else (_plain_rows(file), FOLDS)
    except OSError as error:
        raise UserError(f"{error.filename or file}: {error.strerror}") from None
    for line, paths, _ in rows:
        for path in paths:
            if not os.path.isfile(file.parent / path):  # Leaving the pair out would shift the folds.
                raise UserError(f"{file} line {line}: {file.parent / path} does not exist")
    distinct, pairs = _number_distinct(path for _, paths, _ in rows for path in paths)
    return PairSet(
        name, ImageFiles.of(distinct, file.parent), pairs, np.array([row[2] for row in rows]), folds
    )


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


Rows = list[tuple[int, Sequence[str], bool]]


def _plain_rows(file: Path) -> Rows:
    rows: Rows = []
    for line, paths, answer in read_rows(file, file.parent, path_count=2):
        same = bool(_SAME.fullmatch(answer))
        if not same and not _DIFFERENT.fullmatch(answer):
            raise UserError(f"{file} line {line}: expected 1 (same) or 0 (different), found {answer[:60]!r}")
        rows.append((line, paths, same))
    return rows


def _is_lfw(file: Path) -> bool:
    lines = [line for _, line in islice(read_lines(file), _SNIFFED_LINES)]
    return not any(map(count_paths, lines)) and any(map(_LFW_ROW.fullmatch, lines))


def _lfw_rows(file: Path) -> tuple[Rows, int]:
    lines = [(number, line.replace('"', "")) for number, line in read_lines(file) if line[0] != "#"]
    header = _LFW_HEADER.fullmatch(lines[0][1]) if lines else None
    entries = []
    for number, line in lines[1:] if header else lines:
        match = _LFW_ROW.fullmatch(line)
        if not match:
            raise UserError(f"{file} line {number}: expected 'name i j' or 'name i other j': {line[:100]!r}")
        person, first, other, second = match.groups()
        stems = [f"{who}/{who}_{int(shot):04d}" for who, shot in ((person, first), (other or person, second))]
        entries.append((number, stems, other in (None, person)))
    announced = 2 * int(header[1]) * int(header[2] or 1) if header else len(entries)
    if not entries or len(entries) != announced:
        raise UserError(f"{file} line 1 announces {announced} pairs, but {len(entries)} follow")
    folder, suffix = _lfw_image_folder(file, entries[0][0], entries[0][1][0])
    rows: Rows = [
        (number, [locate(file.parent, f"{folder}/{stem}{suffix}") for stem in stems], same)
        for number, stems, same in entries
    ]
    folds = int(header[1]) if header and header[2] else 1
    if header and folds == 1:
        # pairsDevTest.txt has no folds and lists the same pairs first: deal both kinds out evenly.
        rows = [row for fold in range(FOLDS) for row in rows[fold::FOLDS]]
    return rows, folds if folds > 1 else FOLDS


def _lfw_image_folder(file: Path, line: int, stem: str) -> tuple[str, str]:
    """The people's folders are beside the list or one level down; also finds the images' suffix."""

    def suffixes(folder: str) -> list[str]:
        base = file.parent / folder
        endings = (*IMAGE_SUFFIXES, *map(str.upper, IMAGE_SUFFIXES))
        return [ending for ending in endings if os.path.isfile(base / locate(base, stem + ending))]

    folders = ["."] if suffixes(".") else sorted(filter(suffixes, os.listdir(file.parent)))
    if not folders:
        raise UserError(f"{file} line {line}: {stem}.jpg is not in {file.parent} or a folder directly in it")
    if len(folders) > 1:
        raise UserError(f"{file}: {' and '.join(folders)} each hold its images; put it inside the one to use")
    return folders[0], suffixes(folders[0])[0]


def _generated_pairs() -> PairSet:
    """For each identity that training never sees, one pair with itself and one with the next."""
    images = GeneratedImages("validation", _GENERATED_IDENTITIES, images_per_class=2)
    first = np.arange(0, len(images), 2)
    pairs = np.stack([first, first + 1, first, (first + 3) % len(images)], axis=1).reshape(-1, 2)
    return PairSet(GENERATED, images, pairs, np.arange(len(pairs)) % 2 == 0)
