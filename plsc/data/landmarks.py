"""Lists of five landmarks for each image, as detectors and the public sets write them.

They put the ten numbers among boxes, labels and scores, as x y pairs or with all the x first. The reading
that looks like a face is the right one.
"""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np

from plsc.data.alignment import AlignedFaces, misfit
from plsc.data.decoding import IMAGE_SUFFIXES
from plsc.data.files import ImageFiles
from plsc.data.sources import ImageSource
from plsc.data.table import read_lines
from plsc.errors import UserError

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_NAME = re.compile(
    rf"(?:\d+\t)?(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\"?(?=[\s,;]|$)", re.IGNORECASE
)
_BARE_NAME = re.compile(r'("[^"]*"|[^\t,;]*(?=[\t,;])|\S+)')
_PAIRS = np.arange(10).reshape(5, 2)
# Where each point's x and y lie, from the first number: in pairs, all x first, or in pairs with a flag each.
_ORDERS = (_PAIRS, _PAIRS.reshape(2, 5).T, _PAIRS + np.arange(5)[:, None])
_FACE_LIKE, _CLEARLY_BETTER = 0.45, 1.5
_JUDGED_ROWS = 500


class Landmarks:
    def __init__(self, files: Sequence[Path]) -> None:
        self._files, self._faces = files, dict[str, np.ndarray]()
        crowded = set()
        for file in files:
            for name, points in _read(file):
                other = self._faces.setdefault(key := _key(name), points)
                if not np.array_equal(other, points):
                    crowded.add(name)
                    self._faces[key] = max(other, points, key=lambda each: each.var(axis=0).sum())
        if crowded:
            log.warning(
                "%d image(s), such as %s, have several faces; the largest is taken",
                len(crowded),
                min(crowded),
            )

    def aligned(self, images: ImageSource) -> AlignedFaces:
        """An image is found by the end of its path, with or without its suffix."""
        if not isinstance(images, ImageFiles):
            raise UserError(
                f"--landmarks is for image files, and {images.describe(0)} is not one of those alone"
            )
        points, users = np.empty((len(images), 5, 2)), dict[str, str]()
        for index in range(len(images)):
            path = os.path.abspath(images.path(index))
            parts = _key(path).split("/")
            key = next(
                (end for at in range(len(parts)) if (end := "/".join(parts[at:])) in self._faces), None
            )
            if key is None:
                raise UserError(
                    f"{images.describe(index)} has no landmarks in {', '.join(map(str, self._files))}"
                )
            if users.setdefault(key, path) != path:
                raise UserError(
                    f"the landmarks of {key!r} fit both {users[key]} and {path}; list longer paths"
                )
            points[index] = self._faces[key]
        return AlignedFaces(images, points)


def _key(name: str) -> str:
    name = os.path.normpath(normalize("NFC", name).replace("\\", "/"))
    return re.sub(
        r"^(\.\./)+", "", os.path.splitext(name)[0] if name.lower().endswith(IMAGE_SUFFIXES) else name
    )


def _read(file: Path) -> Iterator[tuple[str, np.ndarray]]:
    rows = list(_rows(file))
    if not rows:
        raise UserError(f"{file}: expected lines of an image and its landmarks, x1 y1 ... x5 y5")
    ((width, _),) = Counter(len(numbers) for *_, numbers in rows).most_common(1)
    for line, _, numbers in rows:
        if len(numbers) != width:
            raise UserError(f"{file} line {line}: it has {len(numbers)} numbers, and most lines have {width}")
    table = np.array([numbers for *_, numbers in rows])
    judged = table[:: max(len(table) // _JUDGED_ROWS, 1)]
    readings = [start + order for order in _ORDERS for start in range(width - order.max())]
    errors = [np.median(misfit(judged[:, columns])) for columns in readings]
    best, *others = sorted(errors)
    if not best < _FACE_LIKE or (others and others[0] < _CLEARLY_BETTER * best):
        raise UserError(
            f"{file} line {rows[0][0]}: no one reading of its numbers is clearly a face. Write each "
            "line as the image "
            "and x1 y1 ... x5 y5 in pixels: the eyes, the nose and the mouth's corners, left in the "
            "picture first"
        )
    points = table[:, readings[errors.index(best)]]
    for (line, name, _), face in zip(rows, points, strict=True):
        if (
            np.ptp(face, axis=0).max() >= 2
        ):  # Detectors write -1 or 0 for all of a face that they did not find.
            yield name, face
        elif len(np.unique(face)) > 1:
            raise UserError(f"{file} line {line}: the landmarks lie within two pixels; give them in pixels")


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
        rest = (
            rest.replace(",", ".") if ";" in rest or "\t" in rest else rest
        )  # Then a comma is a decimal one.
        cells = [cell for cell in re.split(r'[\s,;"]+', rest) if _NUMBER.fullmatch(cell)]
        if len(cells) >= _PAIRS.size and np.isfinite(numbers := list(map(float, cells))).all():
            started = True
            yield line, name, numbers
        elif started or name.lower().endswith(IMAGE_SUFFIXES):  # What comes before is a count or a header.
            raise UserError(
                f"{file} line {line}: expected an image and ten numbers or more, found {text[:100]!r}"
            )
