"""Which column of a table holds what. Lists, parquet files and the records in tar files are all tables."""

import re
import shlex
from collections.abc import Sequence

from plsc.data import cameras
from plsc.data.hints import NO_COLUMN, PATH_COLUMN, Ambiguous, Hints, Use
from plsc.data.rows import GALLERY, QUERY, Column, Row, Rows
from plsc.errors import UserError

LABEL_HEADINGS = ("label", "class", "class_id", "identity", "person")
SPLIT_HEADINGS = ("split", "subset", "evaluation_status")
ANSWER_HEADINGS = ("same", "issame", "is_same")
_ROLE_HEADINGS = {"is_query": QUERY, "is_gallery": GALLERY}
HEADINGS = (*LABEL_HEADINGS, *SPLIT_HEADINGS, *cameras.HEADINGS, *_ROLE_HEADINGS)

_YES = re.compile(r"true|same|yes|\+?1([.,]0*)?(e[+-]?0+)?", re.IGNORECASE)
_NO = re.compile(r"false|different|no|(\+?0|-1)([.,]0*)?(e[+-]?0+)?", re.IGNORECASE)
# These describe the picture or its file, and cannot be a split or a camera.
_HARMLESS = re.compile(
    r"(.*[_ ])?(width|height|size|channels|format|mode|url|licen[sc]e|b?box|score|[xywh]_?\d?)", re.IGNORECASE
)
# These headings never mean a label, even if there is no other column.
_NOT_LABELS = ("", "file_name", "filename", "path", "url", "key", "width", "height", "__index_level_0__")
_FEW_VALUES = 32


def truth(cell: str) -> bool | None:
    if _YES.fullmatch(cell):
        return True
    if _NO.fullmatch(cell):
        return False
    return None


def column_called(name: str, header: Sequence[str], among: Sequence[int]) -> int | None:
    """Find a column by its heading, or by its number from 1."""
    if name.isdecimal():
        return int(name) - 1 if int(name) - 1 in among else None
    return next((at for at in among if at < len(header) and header[at].lower() == name.lower()), None)


class Columns:
    """`among` are the columns other than the image's, counted from 0. A table without a header has none."""

    def __init__(self, place: str, header: Sequence[str], among: Sequence[int], hints: Hints) -> None:
        self._place = place
        self._header = header
        self._hints = hints
        self._free = list(among)
        self.assumed_label = ""
        self.label = self._declared("label_column")
        self.split = self._declared("split_column")
        self.camera = self._declared("camera_column")
        # A heading that the user has overruled is not a spare column either.
        split = self._headed(SPLIT_HEADINGS)
        self._roles: dict[int, int] = {}
        for name, role in _ROLE_HEADINGS.items():
            at = self._headed([name])
            if at is not None:
                self._roles[at] = role
        # In open-metric-learning's tables, the images of one sequence are not matched with each other.
        camera = self._headed((*cameras.HEADINGS, "sequence") if self._roles else cameras.HEADINGS)
        if self.split is None and hints.split_column not in (NO_COLUMN, PATH_COLUMN):
            self.split = split
        if self.camera is None and hints.camera_column not in (NO_COLUMN, PATH_COLUMN):
            self.camera = camera
        if self.label is None and hints.label_column != PATH_COLUMN:
            self.label = self._usual_label()
        self._spare = [at for at in self._free if not _HARMLESS.fullmatch(self._heading(at))]

    @property
    def used(self) -> list[int]:
        named = [at for at in (self.label, self.split, self.camera) if at is not None]
        return [*named, *self._roles, *self._spare]

    def row(self, path: str, cells: Sequence[str], split: str = "") -> Row:
        """`split` is that of the table's file."""
        return Row(
            path,
            "" if self.label is None else cells[self.label],
            split if self.split is None else cells[self.split].lower(),
            "" if self.camera is None else cells[self.camera],
            sum(role for at, role in self._roles.items() if truth(cells[at])),
        )

    def watch_spare(self, rows: Rows, cells: Sequence[str]) -> None:
        """Call it for each row, before adding it. A column is dropped once it has many values."""
        for at in self._spare:
            name = self._name(at)
            if not len(rows):
                rows.spare[name] = Column()
            column = rows.spare.get(name)
            if column is not None:
                column.add(cells[at])
                if len(column.numbers) > _FEW_VALUES:
                    del rows.spare[name]

    def _heading(self, at: int) -> str:
        return self._header[at].lower().replace(" ", "_") if self._header else ""

    def _name(self, at: int) -> str:
        """The column's name as the user would write it in a flag."""
        is_usable = self._heading(at) and not self._heading(at).isdecimal()
        return shlex.quote(self._header[at]) if is_usable else str(at + 1)

    def _declared(self, setting: str) -> int | None:
        name = getattr(self._hints, setting)
        if name in (None, NO_COLUMN, PATH_COLUMN):
            return None
        at = column_called(name, self._header, self._free)
        if at is not None:
            self._free.remove(at)
            return at
        is_for_validation = setting == "camera_column" and self._hints.use is Use.TRAINING
        if self._hints.is_in_training or is_for_validation:
            return None
        raise UserError(f"{self._place}: there is no column {name} for --{setting}; give {self._choices()}")

    def _headed(self, headings: Sequence[str]) -> int | None:
        found = [at for at in self._free if self._heading(at) in headings]
        if len(found) != 1:
            return None
        self._free.remove(found[0])
        return found[0]

    def _usual_label(self) -> int | None:
        """The column with a usual heading, or the only one left. None if the folders are the labels."""
        at = self._headed(LABEL_HEADINGS)
        if at is not None:
            return at
        if not self._free:
            return None
        possible = [at for at in self._free if not self._header or self._heading(at) not in _NOT_LABELS]
        if len(possible) == 1 and self._heading(possible[0]) not in ANSWER_HEADINGS:
            self._free.remove(possible[0])
            self.assumed_label = self._name(possible[0])
            return possible[0]
        advice = "" if self._header else ". A name with spaces needs quotes, or tabs between the columns"
        if len(possible) > 1:
            problem = f"{len(possible)} columns could be the label"
        else:
            problem = "no column is a label"
        raise Ambiguous(f"{self._place}: {problem}; give --label_column {self._choices()}{advice}")

    def _choices(self) -> str:
        return " or ".join(map(self._name, self._free[:12])) or PATH_COLUMN
