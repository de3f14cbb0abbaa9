"""The lines of a list of five landmarks for each image, as detectors and the public sets write them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plsc.data.formats.text_table import read_lines, split_line
from plsc.data.images.decoding import IMAGE_SUFFIXES
from plsc.errors import UserError

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_AXIS = re.compile(r"(?:.*[\d_ .])?([xy])(?:_?\d+)?", re.IGNORECASE)  # as in x1, P1X and lefteye_x
_POINTS = np.arange(10).reshape(5, 2)
_ADVICE = (
    "Write each line as the image and x1 y1 ... x5 y5 in pixels: the eyes, the nose and the mouth's corners, "
    "left first. For another order of x and y, add a header such as `image x1 x2 x3 x4 x5 y1 y2 y3 y4 y5`"
)


class _Line(NamedTuple):
    number: int
    image: str
    values: list[float]
    leading: str  # face2rec's flag, or a row number


def read_landmarks(file: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each face's image and its [5, 2] points."""
    header: list[str] = []
    lines = list(_lines(file, header))
    if not lines:
        raise UserError(f"{file}: expected lines of an image and its landmarks, x1 y1 ... x5 y5")
    first = lines[0]
    for line in lines:
        if len(line.values) != len(first.values):
            raise UserError(
                f"{file} line {line.number}: it has {len(line.values)} numbers, and line {first.number} has "
                f"{len(first.values)}"
            )
    table = np.array([line.values for line in lines])
    columns = _headed_columns(header, table.shape[1])
    if columns is None:
        columns = _usual_columns(table, lines)
    if columns is None:
        raise UserError(
            f"{file} line {first.number}: no known list has its {table.shape[1]} numbers. {_ADVICE}"
        )
    faces = table[:, columns]
    # Detectors write -1 or 0 for all of a face that they did not find.
    is_found = np.ptp(faces, axis=(1, 2)) > 0
    tiny = np.flatnonzero(is_found & (np.ptp(faces, axis=1).max(axis=1) < 2))
    if len(tiny):
        raise UserError(
            f"{file} line {lines[tiny[0]].number}: the landmarks lie within two pixels; give them in pixels"
        )
    if is_found.any() and _are_in_order(faces[is_found]).mean() < 0.5:
        raise UserError(f"{file} line {first.number}: its points are not in the order of a face. {_ADVICE}")
    if table.shape[1] in (14, 15) and is_found.any() and _has_narrow_eyes(faces[is_found]).mean() > 0.5:
        raise UserError(
            f"{file} line {first.number}: it may hold seven points, and not a box and five. {_ADVICE}"
        )
    return ((lines[at].image, faces[at]) for at in np.flatnonzero(is_found))


def _headed_columns(header: list[str], count: int) -> np.ndarray | None:
    """The columns of the points, if the last headings name five x and five y."""
    axes = [found[1].lower() if found else "" for found in map(_AXIS.fullmatch, header[-count:])]
    if len(axes) != count or axes.count("x") != len(_POINTS) or axes.count("y") != len(_POINTS):
        return None
    return np.array([[at for at, axis in enumerate(axes) if axis == own] for own in "xy"]).T


def _usual_columns(table: np.ndarray, lines: list[_Line]) -> np.ndarray | None:
    is_score = np.abs(table).max(axis=0) <= 1
    is_whole = (table % 1).max(axis=0) == 0
    count = table.shape[1]
    if count == 10 or (count == 11 and is_score[-1]):  # CelebA, VGGFace2; IJB has a score
        return _POINTS
    if count == 11 and is_whole[0]:  # CASIA and RFW have a label
        return 1 + _POINTS
    if count == 14 or (count == 15 and is_score[-1]):  # a box first
        return 4 + _POINTS
    if count == 15 and is_score[4]:  # a box and a score first
        return 5 + _POINTS
    if count == 15 and all(line.leading in ("0", "1") for line in lines):  # face2rec: a label, a box, all x
        return 5 + _POINTS.reshape(2, 5).T
    if count in (19, 20) and is_score[6]:  # RetinaFace: a box, and a flag after each point
        return 4 + _POINTS + np.arange(5)[:, None]
    return None


def _are_in_order(faces: np.ndarray) -> np.ndarray:
    """At any rotation, the mouth is parallel to the eyes, and the nose is on the mouth's side of them."""
    left_eye, right_eye, nose, left_corner, right_corner = (faces @ [1, 1j]).T
    across = np.conj(right_eye - left_eye)
    mouth = (right_corner - left_corner) * across
    is_parallel = mouth.real > 2 * np.abs(mouth.imag)
    nose_depth, mouth_depth = (((point - left_eye) * across).imag for point in (nose, left_corner))
    return is_parallel & (nose_depth > 0) & (mouth_depth > 0)


def _has_narrow_eyes(faces: np.ndarray) -> np.ndarray:
    """Two eyes are further apart than the mouth is wide. The two corners of one eye are not."""
    left_eye, right_eye, _, left_corner, right_corner = (faces @ [1, 1j]).T
    return np.abs(right_eye - left_eye) < 0.8 * np.abs(right_corner - left_corner)


def _separator_of(text: str) -> str:
    for mark in "\t;":
        if mark in text:
            return mark
    return "," if text.count(",") >= 9 else " "


def _lines(file: Path, header: list[str]) -> Iterator[_Line]:
    """RetinaFace's lists have `# image` on a line above its faces. `header` gets the headings."""
    heading = ""
    has_started = False
    for number, text in read_lines(file):
        text = text.strip(" \ufeff")
        separator = _separator_of(text)
        cells = [cell.strip() for cell in split_line(text, separator)]
        if text.startswith("#") and not _NUMBER.fullmatch(cells[-1]):
            if text.lower().endswith(IMAGE_SUFFIXES):
                heading = text[1:].strip()
            continue
        leading, image, rest = _divided(cells, separator, heading)
        words = " ".join(rest).replace(",", "." if separator in "\t;" else " ").split()
        values = [float(word) for word in words if _NUMBER.fullmatch(word)]
        if len(values) >= _POINTS.size and np.isfinite(values).all():
            has_started = True
            yield _Line(number, image, values, leading)
        elif has_started or image.lower().endswith(IMAGE_SUFFIXES):
            raise UserError(
                f"{file} line {number}: expected an image and ten numbers or more, found {text[:100]!r}"
            )
        else:
            header[:] = cells if len(cells) >= _POINTS.size else text.split()


def _divided(cells: list[str], separator: str, heading: str) -> tuple[str, str, list[str]]:
    """What stands before the image, the image, and the cells after it. A path runs on to its ending."""
    end = next((at for at, cell in enumerate(cells) if cell.lower().endswith(IMAGE_SUFFIXES)), None)
    if end is None and heading:
        return "", heading, cells
    if end is None:
        starts_with_number = len(cells) > 1 and cells[0].isdecimal()
        end = 1 if starts_with_number and not _NUMBER.fullmatch(cells[1].replace(",", ".")) else 0
    start = 1 if end > 0 and separator != " " and cells[0].isdecimal() else 0
    return "".join(cells[:start]), separator.join(cells[start : end + 1]), cells[end + 1 :]
