"""Text tables of image paths and one value, as people and spreadsheets save them.

Paths hold spaces and commas, so the text alone does not tell the separator. The files do: the right way
to split a line is the one that gives paths which exist.
"""

import csv
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from unicodedata import normalize

from plsc.data.decoding import IMAGE_SUFFIXES
from plsc.errors import UserError

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst")
MAX_LINE_CHARACTERS = 16384

_SAMPLE_LINES = 200
_SUFFIXES = (*IMAGE_SUFFIXES, ".bin")
_SUFFIX = re.compile(rf"(?:{'|'.join(map(re.escape, _SUFFIXES))})(?=[\s,;]|$)", re.IGNORECASE)
_VALUE_HEADINGS = ("label", "class", "class_id", "identity", "person", "same", "issame", "is_same")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_BLANK = " \t\r\n\xa0\ufeff\u200b"

Splitter = Callable[[str], list[str]]


def read_lines(file: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines that hold something."""
    try:
        with open(file, encoding="utf-8-sig", errors="surrogateescape") as text:
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
                if _NOT_TEXT.search(line):
                    raise UserError(f"{file} line {number}: not UTF-8 text; save the file as UTF-8")
                if len(line) > MAX_LINE_CHARACTERS:
                    raise UserError(f"{file} line {number}: longer than {MAX_LINE_CHARACTERS} characters")
                if line.strip(_BLANK + ',;"\x1a'):
                    yield number, line.rstrip(_BLANK)
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}") from None


def read_rows(file: Path, root: Path, path_count: int) -> Iterator[tuple[int, list[str], str]]:
    """Line number, `path_count` paths relative to `root`, and the value, for each row of data."""
    lines = (
        (number, line)
        for number, line in read_lines(file)
        if not line.startswith("#") or _names_a_file(root, line)
    )
    sample = list(islice(lines, _SAMPLE_LINES))
    split, path_columns, width = _choose_layout(file, root, sample, path_count)

    def is_data(line: str) -> bool:
        cells = split(line)
        return any(cell.lower().endswith(_SUFFIXES) or _exists(root, cell) for cell in cells) or any(
            _exists(root, cell) for cell in _split_after_suffixes(line)
        )

    first = next(position for position, (_, line) in enumerate(sample) if is_data(line))
    header = split(sample[first - 1][1]) if first else []
    rows = [cells for _, line in sample[first:] if len(cells := split(line)) == width]
    others = [c for c in range(width) if c not in path_columns and any(cells[c] for cells in rows)]
    named = [c for c in others if c < len(header) and header[c].lower() in _VALUE_HEADINGS]
    if len(others) != 1 and len(named) != 1:
        raise UserError(
            f"{file} line {sample[first][0]}: {len(others)} columns beside the path could be the label; "
            "keep one, or add a header row that calls it 'label'"
        )
    (value_column,) = others if len(others) == 1 else named
    is_plain = (*path_columns, value_column) == tuple(range(width))

    for number, line in chain(sample[first:], lines):
        cells = split(line)
        if cells == header:
            continue
        if len(cells) != width and is_plain:  # A comma in a path, or spaces typed for a tab.
            cells = _split_after_suffixes(line)
            if re.search("[\t,;]", cells[-1]):
                cells = []
        if len(cells) != width or not cells[value_column]:
            expected = "a path and a label" if path_count == 1 else "two paths and 1 or 0"
            raise UserError(f"{file} line {number}: expected {expected}, found {line[:100]!r}")
        paths = [locate(root, cells[column]) for column in path_columns]
        for path in paths:
            if not path.lower().endswith(_SUFFIXES) and not _exists(root, path):
                raise UserError(f"{file} line {number}: {path[:100]!r} is not an image file")
        yield number, paths, cells[value_column]


def count_paths(line: str) -> int:
    return len(_SUFFIX.findall(line.replace('"', " ")))


def locate(root: Path, path: str) -> str:
    """A typed path as this system spells it: forward slashes, and accents stored as in the file's name."""
    path = path.replace("\\", "/")
    if path.isascii():
        return path
    forms = (path, normalize("NFC", path), normalize("NFD", path))
    spellings = [os.fsdecode(form.encode(errors="surrogateescape")) for form in forms]  # In any locale.
    return next((name for name in spellings if os.path.exists(os.path.join(root, name))), spellings[0])


def _choose_layout(
    file: Path, root: Path, sample: list[tuple[int, str]], path_count: int
) -> tuple[Splitter, tuple[int, ...], int]:
    """The splitter, path columns and column count that most lines agree on."""
    if not sample:
        raise UserError(f"{file} is empty")
    votes: Counter[tuple[Splitter, tuple[int, ...], int]] = Counter()
    for split in _SPLITTERS:
        for _, line in sample:
            cells = split(line)
            found = tuple(column for column, cell in enumerate(cells) if _exists(root, cell))
            if len(found) == path_count < len(cells):
                votes[split, found, len(cells)] += 1
    # Splitting after suffixes fits nearly any line, so it must not outvote a real separator.
    for layout, _ in votes.most_common():
        if layout[0] in _SPLITTERS[:3]:
            return layout
    if votes:
        return votes.most_common(1)[0][0]
    number, line = next((entry for entry in sample if _SUFFIX.search(entry[1])), sample[-1])
    expected = "an image and its label" if path_count == 1 else "two images and 1 or 0"
    raise UserError(f"{file} line {number}: expected {expected}, with paths under {root}: {line[:100]!r}")


def _split_on(separator: str, line: str) -> list[str]:
    if '"' in line:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        cells = line.split(separator)
    cells = [cell.strip(_BLANK) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _split_after_suffixes(line: str) -> list[str]:
    ends = [0, *(match.end() for match in _SUFFIX.finditer(line)), len(line)]
    cells = [line[start:end].strip(_BLANK + ",;") for start, end in pairwise(ends)]
    return [cell for cell in cells if cell]


def _split_on_spaces(line: str) -> list[str]:
    return _split_on(" ", line.strip(_BLANK)) if '"' in line else line.split()


def _split_spaced_paths(line: str) -> list[str]:
    return _split_on_spaces(line) if '"' in line else _split_after_suffixes(line)


_SPLITTERS: tuple[Splitter, ...] = (
    *(partial(_split_on, separator) for separator in "\t;,"),
    _split_spaced_paths,
    _split_on_spaces,
)


def _exists(root: Path, cell: str) -> bool:
    return os.path.isfile(os.path.join(root, locate(root, cell)))


def _names_a_file(root: Path, line: str) -> bool:
    return any(_exists(root, split(line)[0]) for split in _SPLITTERS)
