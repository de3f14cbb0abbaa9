"""The three tables in the `meta` folder of IJB-B or IJB-C, as InsightFace distributes them."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from plsc.errors import UserError

_CHARACTERS_AT_ONCE = 1 << 21

_FACE = np.dtype([("image", object), ("landmarks", float, (5, 2)), ("score", float)])
_MEMBERSHIP = np.dtype([("image", object), ("template", np.int64), ("media", np.int64)])
_PAIR = np.dtype([("templates", np.int64, 2), ("same", np.int64)])
_COLUMNS = {
    _FACE: "an image, ten landmark coordinates and a detector score",
    _MEMBERSHIP: "an image, a template id and a media id",
    _PAIR: "two template ids and 1 or 0",
}


@dataclass(frozen=True)
class _Block:
    file: Path
    first_line: int
    lines: list[str]
    rows: np.ndarray

    def refuse(self, bad_rows: np.ndarray, problem: str) -> None:
        if bad_rows.any():
            # Blank lines give no row.
            numbered = [entry for entry in enumerate(self.lines, self.first_line) if entry[1].strip()]
            number, line = numbered[bad_rows.argmax()]
            raise UserError(f"{self.file} line {number}: {problem}: {line.strip()[:100]!r}")


def read_faces(file: Path, image_folder: Path) -> np.ndarray:
    """Rows of `image`, `landmarks` and `score`."""
    parts = []
    for block in _blocks(file, _FACE):
        landmarks = block.rows["landmarks"]
        scores = block.rows["score"]
        block.refuse(~np.isfinite(landmarks.sum(axis=(1, 2)) + scores), "a number is not finite")
        block.refuse((landmarks == landmarks[:, :1]).all(axis=(1, 2)), "the landmarks are all one point")
        missing = [not (image_folder / image).is_file() for image in block.rows["image"]]
        block.refuse(np.array(missing), f"the image is not in {image_folder}")
        parts.append(block.rows)
    return np.concatenate(parts)


def read_membership(file: Path, images: np.ndarray) -> np.ndarray:
    """Rows of `template` and `media`, one for each of `images` and in their order."""
    rows = np.concatenate([block.rows for block in _blocks(file, _MEMBERSHIP)])
    if len(rows) != len(images):
        raise UserError(f"{file} has {len(rows)} rows, but the file of landmarks has {len(images)}")
    if (rows["image"] != images).any() and sorted(rows["image"]) == sorted(images):
        raise UserError(
            f"{file} lists the images in another order than the file of landmarks; sort both alike"
        )
    return rows


def read_pairs(file: Path, template_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs as positions in the ascending `template_ids`, and which are of one person: 5 bytes a pair."""
    pairs = []
    same = []
    for block in _blocks(file, _PAIR):
        ids = block.rows["templates"]
        labels = block.rows["same"]
        positions = np.searchsorted(template_ids, ids).clip(max=len(template_ids) - 1)
        block.refuse((template_ids[positions] != ids).any(axis=1), "a template has no image")
        block.refuse((labels != 0) & (labels != 1), "the label is neither 1 nor 0")
        pairs.append(positions.astype(np.min_scalar_type(len(template_ids))))
        same.append(labels == 1)
    return np.concatenate(pairs), np.concatenate(same)


def _blocks(file: Path, row_type: np.dtype[Any]) -> Iterator[_Block]:
    first_line = 1
    empty = True
    try:
        with open(file, encoding="utf-8-sig", errors="surrogateescape") as text:
            while lines := text.readlines(_CHARACTERS_AT_ONCE):
                rows = _parse(lines, row_type)
                if rows is None:
                    at = next(at for at, line in enumerate(lines) if _parse([line], row_type) is None)
                    raise UserError(
                        f"{file} line {first_line + at}: expected {_COLUMNS[row_type]}, separated by spaces, "
                        f"found {lines[at].strip()[:100]!r}"
                    )
                yield _Block(file, first_line, lines, rows)
                first_line += len(lines)
                empty = empty and not len(rows)
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}") from None
    if empty:
        raise UserError(f"{file} is empty")


def _parse(lines: list[str], row_type: np.dtype[Any]) -> np.ndarray | None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "loadtxt: input contained no data")
        try:
            return np.loadtxt(lines, row_type, comments=None, ndmin=1)
        except ValueError:
            return None
