"""Text tables with image paths, as people and spreadsheets save them.

The first line that names an image fixes the separator and the columns. The line above it is the header, if it
has as many cells.
"""

import csv
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, product
from pathlib import Path
from unicodedata import normalize

from plsc.data.columns import LABEL_HEADINGS
from plsc.data.images.decoding import IMAGE_SUFFIXES
from plsc.errors import UserError

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst")
MAX_LINE_CHARACTERS = 16384

_SAMPLE_LINES = 200
_MOST_TITLE_LINES = 5
_ENDINGS = (*map(str.upper, IMAGE_SUFFIXES), *IMAGE_SUFFIXES)
_SUFFIXES = (*IMAGE_SUFFIXES, ".bin")
_PATH_END = re.compile(rf'(?:{"|".join(map(re.escape, _SUFFIXES))})"? *(?=([,;])|\s|$|(?<= ))', re.IGNORECASE)
_URL = re.compile(r"\w+://[^\s,;]*")
_LIKE_A_PATH = re.compile(r".*(/.*|\.\w{2,4})")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_BLANK = " \t\r\n\xa0\ufeff\u200b"


def read_lines(file: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines that hold something."""
    with open(file, encoding="utf-8-sig", errors="surrogateescape") as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
            if _NOT_TEXT.search(line):
                raise UserError(f"{file} line {number}: not UTF-8 text; save the file as UTF-8")
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(f"{file} line {number}: longer than {MAX_LINE_CHARACTERS} characters")
            if line.strip(_BLANK + ',;"\x1a'):
                yield number, line.rstrip(_BLANK)


def first_lines(file: Path) -> list[str]:
    """The first lines of a file, without the comments."""
    return [line for _, line in islice(read_lines(file), _SAMPLE_LINES) if not line.startswith("# ")]


def count_paths(line: str) -> int:
    return len(_PATH_END.findall(_URL.sub("", line)))


def split_line(line: str, separator: str) -> list[str]:
    """Runs of spaces and tabs are one separator, if that is a space."""
    if separator == " ":
        line = line.replace("\t", " ").strip(_BLANK)
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=separator == " " or '"' in line))
    while cells and not cells[-1].strip(_BLANK):
        cells.pop()
    return cells


def separator_of(line: str) -> str:
    """A tab, or else what follows the first path, or else the first mark that the line has."""
    after_path = _PATH_END.search(line)
    marks = "\t;,"
    if after_path and after_path.end() < len(line):
        marks = "\t" + (after_path[1] or "")
    return next((mark for mark in marks if mark in line), " ")


def cells_of(line: str) -> list[str]:
    """Split a line without knowing its table. Its paths must not hold the separator."""
    return [cell.strip(_BLANK) for cell in split_line(line, separator_of(line))]


def locate(root: Path, path: str) -> str:
    """A typed path as this system spells it: forward slashes, and accents stored as in the file's name."""
    path = path.replace("\\", "/")
    if path.isascii():
        return path
    forms = (path, normalize("NFC", path), normalize("NFD", path))
    spellings = [os.fsdecode(form.encode(errors="surrogateescape")) for form in forms]  # In any locale.
    return next((name for name in spellings if os.path.exists(os.path.join(root, name))), spellings[0])


def exists(root: Path, path: str) -> bool:
    return os.path.isfile(os.path.join(root, locate(root, path)))


class NoImages(UserError):
    """A list's paths do not start from the folder that they were declared to start from."""


class Table:
    """A table with `path_count` paths in each row, which start from `root`. Columns count from 0."""

    def __init__(self, file: Path, root: Path, path_count: int) -> None:
        self.file = file
        self.root = root
        self.path_columns: tuple[int, ...] = ()
        self._joins_the_rest = False
        self._ending = ""  # of the images, if the list leaves it out
        self._expected = "a path and a label" if path_count == 1 else "two paths and 1 or 0"
        sample = [each for each in islice(read_lines(file), _SAMPLE_LINES) if not self._is_comment(each[1])]
        if not sample:
            raise UserError(f"{file} is empty")
        first = self._first_row(sample)
        self.first_line, line = sample[first]
        self._separator = separator_of(line)
        row_lines = [text for _, text in sample[first:]]
        if self._ending:
            self._find_ids(row_lines, path_count)
        else:
            self._find_paths(row_lines, path_count)
        self._heading_line = sample[first - 1][1] if first else None
        header = [cell.strip(_BLANK) for cell in self._split(self._heading_line or "")]
        # Under a header that ends in the label, spaces belong to the label.
        ends_in_label = len(header) == 2 and header[1].lower() in LABEL_HEADINGS
        self._joins_the_rest = self._separator == " " and ends_in_label
        self.width = len(self._cells(line))
        if self._separator != " ":
            self.width = max(self.width, len(header))
        self.header = header if len(header) == self.width else []
        self.other_columns = [at for at in range(self.width) if at not in self.path_columns]
        for number, text in sample[:first]:
            if self._is_like_a_row(text):
                raise self.mistake(number, f"{text[:100]!r} is neither a header nor the row of an image file")

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number and cells, with the paths spelled as they are stored."""
        for number, line in read_lines(self.file):
            if number < self.first_line or line == self._heading_line or self._is_comment(line):
                continue
            cells = self._cells(line)
            fewest = self.path_columns[-1] + 1 if self.header else self.width
            if not fewest <= len(cells) <= self.width:
                problem = f"expected {self._expected} as on line {self.first_line}, found {line[:100]!r}"
                raise self.mistake(number, problem)
            for column in self.path_columns:
                path = locate(self.root, cells[column] + self._ending)
                cells[column] = path
                if not path.lower().endswith(_SUFFIXES) and not exists(self.root, path):
                    raise self.mistake(number, f"{path[:100]!r} is not an image file")
            yield number, cells + [""] * (self.width - len(cells))

    def mistake(self, number: int, problem: str) -> UserError:
        return UserError(f"{self.file} line {number}: {problem}")

    def _first_row(self, sample: list[tuple[int, str]]) -> int:
        for at, (_, line) in enumerate(sample):
            if count_paths(line) or any(exists(self.root, cell) for cell in cells_of(line)):
                return at
        for at, (number, line) in enumerate(sample[:_MOST_TITLE_LINES]):
            tried = product(cells_of(line), _ENDINGS)
            endings = {ending.lower(): ending for cell, ending in tried if exists(self.root, cell + ending)}
            if len(endings) > 1:
                raise self.mistake(
                    number, f"it names images that end in {' and '.join(endings)}; add the endings"
                )
            if endings:
                (self._ending,) = endings.values()
                return at
        raise NoImages(
            f"{self.file} line {sample[0][0]}: no cell has an image's ending, such as .jpg, or names a file "
            f"in {self.root}: {sample[0][1][:100]!r}"
        )

    def _find_paths(self, lines: Sequence[str], count: int) -> None:
        """A path may hold the separator, so it starts at the first cell from which it names a file."""
        needs_suffix = bool(count_paths(lines[0]))
        for start in range(len(self._split(lines[0]))):
            before = self.path_columns
            self.path_columns = (*before, start)
            paths = (cells[start] for cells in map(self._cells, lines) if start < len(cells))
            images = (path for path in paths if path.lower().endswith(_SUFFIXES) or not needs_suffix)
            if not any(exists(self.root, path) for path in images):
                self.path_columns = before
            elif len(self.path_columns) == count:
                return
        raise NoImages(
            f"{self.file} line {self.first_line}: expected {self._expected}, with paths under {self.root}: "
            f"{lines[0][:100]!r}"
        )

    def _find_ids(self, lines: Sequence[str], count: int) -> None:
        """A label may be the name of an image too, but not a different one in every row."""
        columns = [set(cells) for cells in zip(*map(self._cells, lines), strict=False)]

        def names_images(cells: set[str]) -> bool:
            if len(cells) != len(lines):
                return False
            return 2 * sum(exists(self.root, cell + self._ending) for cell in cells) > len(cells)

        self.path_columns = tuple(at for at, cells in enumerate(columns) if names_images(cells))
        if len(self.path_columns) != count:
            raise self.mistake(
                self.first_line, f"no one column names the images; add their ending, {self._ending}"
            )

    def _is_like_a_row(self, line: str) -> bool:
        """A header's cells are words, or 0, 1, 2 as pandas writes them."""
        cells = self._cells(line)
        if len(cells) != self.width or [cell for cell in cells if cell][:2] == ["0", "1"]:
            return False
        has_number = any(cell.isdecimal() for cell in cells) and line == self._heading_line
        return has_number or bool(_LIKE_A_PATH.fullmatch(cells[self.path_columns[0]]))

    def _split(self, line: str) -> list[str]:
        return split_line(line, self._separator if self._separator in line else " ")

    def _cells(self, line: str) -> list[str]:
        """As `_split`, but a path runs on to its suffix, over any separator."""
        cells = self._split(line)
        glue = self._separator if self._separator in line else " "
        for column in self.path_columns:
            for end in range(column, len(cells)):
                if cells[end].rstrip(_BLANK).lower().endswith(_SUFFIXES):
                    cells[column : end + 1] = [glue.join(cells[column : end + 1])]
                    break
        if self._joins_the_rest and len(cells) > 2:
            cells = [cells[0], " ".join(cells[1:])]
        return [cell.strip(_BLANK) for cell in cells]

    def _is_comment(self, line: str) -> bool:
        if not line.startswith("#"):
            return False
        end = _PATH_END.search(line)
        if not end:
            return True
        if exists(self.root, line[: end.end()].strip()):
            return False
        first, *rest = cells_of(line)
        if line[1] != " " and not count_paths(first) and any(exists(self.root, cell) for cell in rest):
            raise UserError(
                f"{self.file}: {line[:100]!r} could be a row or a comment. Put its first cell in quotes, "
                "or a space after the #"
            )
        return True


def open_table(file: Path, roots: Sequence[Path], path_count: int, advice: str) -> Table:
    """Open a table whose paths start from the first of `roots` that holds them."""
    problems = []
    for root in roots:
        try:
            return Table(file, root, path_count)
        except NoImages as error:
            problems.append(error)
    raise NoImages(f"{problems[0]}. {advice}")
