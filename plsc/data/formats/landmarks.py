"""Lists of five landmarks for each image, as detectors and the public sets write them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from unicodedata import normalize

import numpy as np

from plsc.data.formats.text_table import read_lines
from plsc.data.images.alignment import SIZE, AlignedFaces, misfit
from plsc.data.images.decoding import IMAGE_SUFFIXES, BrokenImage
from plsc.data.images.sources import ImageSource
from plsc.declarations.values import Size
from plsc.errors import UserError

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_NAME = re.compile(
    rf"(?:\d+\t)?(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\"?(?=[\s,;]|$)", re.IGNORECASE
)
_BARE_NAME = re.compile(r'("[^"]*"|[^\t,;]*(?=[\t,;])|\S+)')
_PAIRS = np.arange(10).reshape(5, 2)
# Where each point's x and y lie, from the first number: in pairs, all x first, or in pairs with a flag each.
_ORDERS = (_PAIRS, _PAIRS.reshape(2, 5).T, _PAIRS + np.arange(5)[:, None])
_FACE_LIKE, _CLEARLY_BETTER, _CLEARLY_LARGER = 0.45, 1.5, 2
_JUDGED_ROWS = 500


class Landmarks:
    """A line belongs to one image: the file that it names from the list's folder, or the first to fit."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._faces: dict[tuple[Path, str], list[np.ndarray]] = defaultdict(list)
        self._files, self._owners = files, dict[tuple[Path, str], str]()
        for file in files:
            for name, points in _read(file):
                self._faces[file, _key(name)].append(points)

    def aligned(self, images: ImageSource, size: Size = SIZE) -> AlignedFaces:
        if not images.are_files:
            raise UserError("--landmarks is for image files, and not for packed or generated sets, or shards")
        return AlignedFaces(images, lambda index: self._of(os.path.abspath(images.path(index))), size)

    def _of(self, path: str) -> np.ndarray:
        parts, taken = _key(path).split("/"), ""
        for at, file in product(range(len(parts)), self._files):
            if (line := (file, "/".join(parts[at:]))) in self._faces:
                beside = os.path.join(file.parent, line[1] + os.path.splitext(path)[1])
                owner = self._owners.setdefault(line, beside if os.path.exists(beside) else path)
                if os.path.realpath(owner) == os.path.realpath(path):
                    return _largest(self._faces[line])
                taken = f" (those of {line[1]!r} belong to {owner})"
        raise BrokenImage(f"it has no landmarks in {', '.join(map(str, self._files))}{taken}")


def _largest(faces: list[np.ndarray]) -> np.ndarray:
    distinct = np.unique(faces, axis=0)
    sizes = np.sqrt(distinct.var(axis=1).sum(axis=1))
    if np.count_nonzero(sizes * _CLEARLY_LARGER > sizes.max()) > 1:
        raise BrokenImage("its landmarks list several faces of a similar size; keep the right one's line")
    return distinct[sizes.argmax()]


def _key(name: str) -> str:
    name = os.path.normpath(normalize("NFC", name).replace("\\", "/"))
    stem = os.path.splitext(name)[0] if name.lower().endswith(IMAGE_SUFFIXES) else name
    return re.sub(r"^(\.\./)+", "", stem)


def _read(file: Path) -> Iterator[tuple[str, np.ndarray]]:
    rows = list(_rows(file))
    if not rows:
        raise UserError(f"{file}: expected lines of an image and its landmarks, x1 y1 ... x5 y5")
    first, _, example = rows[0]
    for line, _, numbers in rows:
        if len(numbers) != len(example):
            raise UserError(
                f"{file} line {line}: it has {len(numbers)} numbers, and line {first} has {len(example)}"
            )
    table = np.array([numbers for *_, numbers in rows])
    judged = table[:: max(len(table) // _JUDGED_ROWS, 1)]
    readings = [start + order for order in _ORDERS for start in range(len(example) - order.max())]
    errors = [np.median(misfit(judged[:, each])) if _explains(judged, each) else 1 for each in readings]
    best, *others = sorted(errors)
    if not best < _FACE_LIKE or (others and others[0] < _CLEARLY_BETTER * best):
        raise UserError(
            f"{file} line {first}: no one reading of its {len(example)} numbers is clearly a face. Write "
            "each line as the image and x1 y1 ... x5 y5 in pixels: the eyes, the nose and the mouth's "
            "corners, left first"
        )
    for (line, name, _), face in zip(rows, table[:, readings[errors.index(best)]], strict=True):
        if np.ptp(face, axis=0).max() >= 2:
            yield name, face
        elif len(np.unique(face)) > 1:  # Detectors write -1 or 0 for all of a face that they did not find.
            raise UserError(f"{file} line {line}: the landmarks lie within two pixels; give them in pixels")


def _explains(table: np.ndarray, columns: np.ndarray) -> bool:
    """Whether the other numbers are no more than a label, a score, and a box that starts above the eyes."""
    rest = np.delete(table, np.s_[columns.min() : columns.max() + 1 + (np.ptp(columns) > 9)], axis=1)
    rest = np.delete(rest, np.flatnonzero(((rest >= -1) & (rest <= 1)).all(axis=0))[-1:], axis=1)
    x, y = table[:, columns].transpose(2, 0, 1)
    corners = (rest[:, at : at + 2].T for at in range(rest.shape[1] - 3))
    has_box = any(
        np.mean((left < x.min(1)) & (top < y.min(1) - np.ptp(y, axis=1) / 5)) >= 0.5 for left, top in corners
    )
    return rest.shape[1] <= 1 + 4 * has_box


def _rows(file: Path) -> Iterator[tuple[int, str, list[float]]]:
    """Each face's line, image and numbers. RetinaFace's lists have `# image` on a line above its faces."""
    heading, started = "", False
    for line, text in read_lines(file):
        text = text.strip(" \ufeff")
        if text.startswith("#") and not _NUMBER.fullmatch(re.split(r"[\s,;]", text)[-1]):
            heading = named[1].strip() if (named := _NAME.fullmatch(text[1:].strip())) else heading
            continue
        named = _NAME.match(text) or (None if heading else _BARE_NAME.match(text))
        name, rest = (named[1].strip(' "'), text[named.end() :]) if named else (heading, text)
        if ";" in rest or "\t" in rest:  # Then a comma is a decimal one.
            rest = rest.replace(",", ".")
        cells = [cell for cell in re.split(r'[\s,;"]+', rest) if _NUMBER.fullmatch(cell)]
        if len(cells) >= _PAIRS.size and np.isfinite(numbers := list(map(float, cells))).all():
            started = True
            yield line, name, numbers
        elif started or name.lower().endswith(IMAGE_SUFFIXES):  # What comes before is a count or a header.
            raise UserError(
                f"{file} line {line}: expected an image and ten numbers or more, found {text[:100]!r}"
            )
