"""Which camera took an image, as re-identification sets say it."""

import os
import re
import zlib

import numpy as np

from plsc.data.hints import NO_COLUMN, PATH_COLUMN, Hints, Use
from plsc.data.rows import Column, Rows
from plsc.errors import UserError

HEADINGS = ("camera", "cam", "camid", "cam_id", "camera_id")
JUNK = ("-1", "-1.0")  # The identity of an image that counts neither for nor against a probe.

# File names that start with the identity and the camera. DukeMTMC, VeRi and others have adopted Market's.
MARKET_NAME = re.compile(r"(-1|\d+)_c(\d+)[s_]", re.IGNORECASE)
MSMT_NAME = re.compile(r"(\d{4})_\d{3}_(\d\d)_\d{4}(?:morning|noon|afternoon)_")
_DATE = re.compile(r"(19|20)\d\d[01]\d[0-3]\d")
WRITTEN = re.compile(r"c(am(era)?)?[_-]?\d+(s\d+)?", re.IGNORECASE)  # a cell that says that it is a camera
_IN_A_PATH = re.compile(r"(?:^|[/_ -])c(?:am(?:era)?)?[_-]?(\d{1,3})(?=[/_. -]|s\d)", re.IGNORECASE)
_NUMBERED = re.compile(r"(?:c(?:am(?:era)?)?[ _-]?)?(\d{1,10})(?:\.0*|s\d+)?", re.IGNORECASE)


def camera_number(text: str) -> int:
    """The same for `3`, `c03`, `cam3` and `c3s1`. Any other name gets a number of its own."""
    numbered = _NUMBERED.fullmatch(text)
    if numbered:
        return int(numbered[1])
    return 2**32 + zlib.crc32(text.encode(errors="surrogateescape"))


def known_name(path: str) -> re.Match[str] | None:
    name = os.path.basename(path)
    return MARKET_NAME.match(name) or MSMT_NAME.match(name)


def read_file_names(rows: Rows, kept: np.ndarray, hints: Hints) -> None:
    """Give the rows the cameras that their paths hold, and the identities if they have no labels."""
    if rows.known_splits or any(rows.cameras.texts):
        return
    if hints.literal_labels and hints.camera_column == NO_COLUMN:
        return
    if all(known_name(rows.path(row)) for row in kept):
        _read_known_names(rows, kept, hints)
    elif hints.camera_column == PATH_COLUMN:
        rows.cameras = Column(map(_camera_in, rows.paths()))
        if not (any(rows.cameras.texts) or hints.is_in_training or hints.use is Use.TRAINING):
            raise UserError(
                f"{rows.where(kept[0])} names no camera, such as c3 or cam3, nor does any other path"
            )
    elif not hints.camera_column and hints.use is Use.VALIDATION:
        _ask_about_camera_like_names(rows, kept, hints)


def _read_known_names(rows: Rows, kept: np.ndarray, hints: Hints) -> None:
    identities = Column(name[1] if name else "" for name in map(known_name, rows.paths()))
    has_label = rows.labels.mapped(bool)[kept]
    names_decide = rows.are_folders and hints.camera_column == PATH_COLUMN
    if (
        not has_label.any()
        and not hints.camera_column
        and _DATE.match(identities.texts[identities.codes[kept[0]]])
    ):
        hints.ask(
            f"{rows.where(kept[0])}: its name starts with what may be a date, and no folder or list gives "
            f"a label. If that number is the identity, give --camera_column {PATH_COLUMN}"
        )
    if names_decide or not has_label.any():
        rows.labels = identities
    elif not has_label.all() or not is_one_to_one(rows.labels.codes[kept], identities.codes[kept]):
        if not hints.camera_column and (rows.are_folders or hints.use is Use.VALIDATION):
            example = kept[0]
            hints.ask(
                f"{rows.where(example)}: the file names hold identities and cameras, but the labels are "
                f"other ones. Give --camera_column {PATH_COLUMN} to follow the names, or --camera_column "
                f"{NO_COLUMN} to ignore them"
            )
        if hints.camera_column != PATH_COLUMN:
            return
    rows.cameras = Column(map(_camera_in, rows.paths()))


def _ask_about_camera_like_names(rows: Rows, kept: np.ndarray, hints: Hints) -> None:
    found = Column(_camera_in(rows.path(row)) for row in kept)
    named = found.mapped(bool)
    if named.mean() > 0.5 and varies_in_a_class(found.codes[named], rows.labels.codes[kept][named]):
        hints.ask(
            f"{rows.where(kept[named][0])}: most paths seem to name a camera. Give --camera_column "
            f"{PATH_COLUMN} to match images across cameras only, or --camera_column {NO_COLUMN}"
        )


def _camera_in(path: str) -> str:
    if name := known_name(path):
        return name[2]
    found = _IN_A_PATH.findall(path)
    return found[-1] if found else ""


def numbers_of(rows: Rows, kept: np.ndarray) -> np.ndarray | None:
    has_camera = rows.cameras.mapped(bool)[kept]
    if not has_camera.any():
        return None
    if not has_camera.all():
        raise UserError(f"{rows.where(kept[~has_camera][0])} has no camera, and other images have")
    is_numbered = rows.cameras.mapped(lambda text: bool(_NUMBERED.fullmatch(text)))[kept]
    if 0.5 <= is_numbered.mean() < 1:
        raise UserError(f"{rows.where(kept[~is_numbered][0])}: its camera is no number, and most here are")
    return rows.cameras.mapped(camera_number)[kept]


def varies_in_a_class(values: np.ndarray, labels: np.ndarray) -> bool:
    return len(np.unique(labels.astype(np.int64) << 32 | values)) > len(np.unique(labels))


def is_one_to_one(first: np.ndarray, second: np.ndarray) -> bool:
    return not varies_in_a_class(first, second) and not varies_in_a_class(second, first)
