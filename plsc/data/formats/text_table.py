"""Text tables with image paths, as people and spreadsheets save them.

The first line that names an image fixes the separator and the columns. The line above it is the header, if it
has as many cells.
"""

import csv
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from unicodedata import normalize

from plsc.data.images.decoding import IMAGE_SUFFIXES
from plsc.data.labels import LABEL_HEADINGS
from plsc.errors import UserError

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst")
MAX_LINE_CHARACTERS = 16384

_SAMPLE_LINES, _ROOT_LINES = 200, 20
_SUFFIXES = (*IMAGE_SUFFIXES, ".bin")
_PATH_END = re.compile(rf'(?:{"|".join(map(re.escape, _SUFFIXES))})"? *(?=([,;])|\s|$|(?<= ))', re.IGNORECASE)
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


def count_paths(file: Path) -> int:
    """On the first line that names an image, and is no comment."""
    lines = (line for _, line in islice(read_lines(file), _SAMPLE_LINES) if not line.startswith("# "))
    return next(filter(None, (len(_PATH_END.findall(line)) for line in lines)), 0)


def locate(root: Path, path: str) -> str:
    """A typed path as this system spells it: forward slashes, and accents stored as in the file's name."""
    path = path.replace("\\", "/")
    if path.isascii():
        return path
    forms = (path, normalize("NFC", path), normalize("NFD", path))
    spellings = [os.fsdecode(form.encode(errors="surrogateescape")) for form in forms]  # In any locale.
    return next((name for name in spellings if os.path.exists(os.path.join(root, name))), spellings[0])


def find_root(file: Path, folders: Sequence[Path], paths: Sequence[str]) -> Path | None:
    """The first of `folders` to hold one of these paths, or else the one folder in it that holds them all."""
    for folder in folders:
        if any(_exists(folder, path) for path in paths):
            return folder
        inner = sorted(islice(folder.glob("[!.]*/"), _SAMPLE_LINES)) if paths else []
        found = [each for each in inner if all(_exists(each, path) for path in paths[:_ROOT_LINES])]
        if len(found) > 1:
            raise UserError(f"{file}: {found[0]} and {found[1]} each hold its images; give one as data_dir")
        if found:
            return found[0]
    return None


class Table:
    """`root` is the one of `folders` that the paths start from. Columns count from 0."""

    path_columns: tuple[int, ...]
    _joins_the_rest = False

    def __init__(self, file: Path, folders: Sequence[Path], path_count: int) -> None:
        self.file, self.root = file, folders[0]
        self._expected = "a path and a label" if path_count == 1 else "two paths and 1 or 0"
        sample = [each for each in islice(read_lines(file), _SAMPLE_LINES) if not self._is_comment(each[1])]
        if not sample:
            raise UserError(f"{file} is empty")
        is_data = [bool(_PATH_END.search(line)) or self._starts_with_a_file(line) for _, line in sample]
        first = is_data.index(True) if any(is_data) else len(sample) - 1
        self.first_line, line = sample[first]
        after_path = _PATH_END.search(line)
        marks = "\t" + (after_path[1] or "" if after_path and after_path.end() < len(line) else ";,")
        self._separator = next((mark for mark in marks if mark in line), " ")
        # A path may hold the separator, so it starts at the first cell from which it names a file.
        for start in range(len(self._split(line))):
            self.path_columns = self._path_columns(line, start, path_count)
            rows = [self._cells(text) for _, text in sample[first:]]
            if root := find_root(file, folders, [cells[start] for cells in rows if len(cells) > start]):
                self.root = root
                break
        else:
            raise UserError(
                f"{file} line {self.first_line}: expected {self._expected}, with paths under {folders[0]}: "
                f"{line[:100]!r}"
            )
        self._heading_line = sample[first - 1][1] if first else None
        header = self._split(self._heading_line or "")
        # Under a header that ends in the label, spaces belong to the label.
        ends_in_label = len(header) == 2 and header[1].lower() in LABEL_HEADINGS
        self._joins_the_rest = self._separator == " " and ends_in_label
        self.width = max(len(self._cells(line)), len(header) if self._separator != " " else 0)
        self.header = header if len(header) == self.width else []
        self.other_columns = [at for at in range(self.width) if at not in self.path_columns]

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
                path = cells[column] = locate(self.root, cells[column])
                if not path.lower().endswith(_SUFFIXES) and not _exists(self.root, path):
                    raise self.mistake(number, f"{path[:100]!r} is not an image file")
            yield number, cells + [""] * (self.width - len(cells))

    def mistake(self, number: int, problem: str) -> UserError:
        return UserError(f"{self.file} line {number}: {problem}")

    def _split(self, line: str, stripped: bool = True) -> list[str]:
        separator = self._separator if self._separator in line else " "
        if '"' in line:
            cells = next(csv.reader([line.strip(_BLANK)], delimiter=separator, skipinitialspace=True))
        else:
            cells = re.split("[ \t]+", line.strip(_BLANK)) if separator == " " else line.split(separator)
        while cells and not cells[-1].strip(_BLANK):
            cells.pop()
        return [cell.strip(_BLANK) for cell in cells] if stripped else cells

    def _cells(self, line: str) -> list[str]:
        """As `_split`, but a path runs on to its suffix, over any separator."""
        cells, glue = self._split(line, stripped=False), self._separator if self._separator in line else " "
        for column in self.path_columns:
            for end in range(column, len(cells)):
                if cells[end].rstrip(_BLANK).lower().endswith(_SUFFIXES):
                    cells[column : end + 1] = [glue.join(cells[column : end + 1])]
                    break
        cells = [cells[0], " ".join(cells[1:])] if self._joins_the_rest and len(cells) > 2 else cells
        return [cell.strip(_BLANK) for cell in cells]

    def _path_columns(self, line: str, start: int, count: int) -> tuple[int, ...]:
        self.path_columns = (start,)
        if count == 1:
            return (start,)
        cells = self._cells(line)
        later = [at for at in range(start + 1, len(cells)) if cells[at].lower().endswith(_SUFFIXES)]
        return start, later[0] if later and self._separator != " " else start + 1

    def _starts_with_a_file(self, line: str) -> bool:
        return _exists(self.root, re.split(r"[\s,;]", line.strip(_BLANK))[0])

    def _is_comment(self, line: str) -> bool:
        if line.startswith("#") and (end := _PATH_END.search(line)):
            return not _exists(self.root, line[: end.end()].strip())
        return line.startswith("#")


def _exists(root: Path, path: str) -> bool:
    return os.path.isfile(os.path.join(root, locate(root, path)))
