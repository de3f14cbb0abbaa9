"""Text tables of image paths and one value, as people and spreadsheets save them.

Paths hold spaces and commas, so the text alone does not tell the separator. The files do: the right way
to split a line is the one that gives paths which exist.
"""

import csv
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from unicodedata import normalize

from plsc.data import columns
from plsc.data.decoding import IMAGE_SUFFIXES
from plsc.errors import UserError

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst")
MAX_LINE_CHARACTERS = 16384

_SAMPLE_LINES = 200
_ROOT_LINES = 20
_SUFFIXES = (*IMAGE_SUFFIXES, ".bin")
_SUFFIX = re.compile(rf"(?:{'|'.join(map(re.escape, _SUFFIXES))})(?=[\s,;]|$)", re.IGNORECASE)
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


def read_rows(
    file: Path, root: Path, path_count: int, label_column: str | None = None
) -> Iterator[tuple[int, list[str], str]]:
    """Line number, `path_count` paths relative to `root`, and the value, for each row of data.

    In a list of paths alone, the value is the path's folder.
    """

    def all_lines(skipped: int = 0) -> Iterator[tuple[int, str]]:
        kept = (
            each for each in read_lines(file) if not each[1].startswith("#") or _names_a_file(root, each[1])
        )
        return islice(kept, skipped, None)

    def column(number: int) -> Iterator[str]:
        return (cells[number] for _, line in all_lines(first) if len(cells := split(line)) == width)

    sample = list(islice(all_lines(), _SAMPLE_LINES))
    split, path_columns, width = _choose_layout(file, root, sample, path_count)

    def is_data(line: str) -> bool:
        cells = split(line)
        return any(cell.lower().endswith(_SUFFIXES) or _exists(root, cell) for cell in cells) or any(
            _exists(root, cell) for cell in _split_after_suffixes(line)
        )

    first = next(position for position, (_, line) in enumerate(sample) if is_data(line))
    if split is _split_spaced_paths and path_columns == (0,) and width == 2:
        values = list(islice(column(1), _SAMPLE_LINES))
        if values and (label_column or columns.are_columns(values, column(1))):
            split, width = _split_spaced_paths_and_words, 1 + len(values[0].split())
    header = split(sample[first - 1][1]) if first else []
    rows = [cells for _, line in sample[first:] if len(cells := split(line)) == width]
    others = [c for c in range(width) if c not in path_columns and any(cells[c] for cells in rows)]
    value_column = columns.named_column(label_column, header, others) if others or label_column else 0
    if value_column is None and path_count == 1 and not label_column and len(header) != width:
        value_column = columns.known_column(rows, path_columns[0], column)
    if value_column is None:
        numbers = " or ".join(str(other + 1) for other in others)
        advice = f"give --label_column {numbers}" if path_count == 1 and others else "keep one"
        problem = f"{len(others)} columns beside the path could be the label"
        problem = f"there is no label in column {label_column}" if label_column else problem
        raise UserError(
            f"{file} line {sample[first][0]}: {problem}; {advice}, or add a header row that calls it 'label'"
        )
    is_plain = (*path_columns, value_column) == tuple(range(width))

    for number, line in all_lines(first):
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
        value = cells[value_column] if others else os.path.relpath((root / paths[0]).parent, root)
        if not others and value == ".":
            raise UserError(
                f"{file} line {number}: {line[:100]!r} has no label, and no folder to be its class"
            )
        yield number, paths, value


def find_root(file: Path, folders: Sequence[Path]) -> Path:
    """Where the list's paths start: the first of `folders` to hold its images, or else one folder in them."""
    lines = [line for _, line in islice(read_lines(file), _SAMPLE_LINES)]

    def holds(folder: Path, line: str) -> bool:
        return any(_exists(folder, cell) for split in _SPLITTERS for cell in split(line))

    with_paths = list(islice(filter(count_paths, lines), _ROOT_LINES))
    for folder in folders:
        if any(holds(folder, line) for line in lines):
            return folder
        inner = sorted(islice(folder.glob("[!.]*/"), _SAMPLE_LINES)) if with_paths else []
        found = [each for each in inner if all(holds(each, line) for line in with_paths)]
        if len(found) > 1:
            raise UserError(f"{file}: {found[0]} and {found[1]} each hold its images; give one as data_dir")
        if found:
            return found[0]
    return folders[0]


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
    if path_count == 1 and any(_exists(root, line.strip(_BLANK + '",;')) for _, line in sample):
        return lambda line: [line.strip(_BLANK + '",;')], (0,), 1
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


def _split_spaced_paths_and_words(line: str) -> list[str]:
    cells = _split_spaced_paths(line)
    return cells if '"' in line else cells[:-1] + " ".join(cells[-1:]).split()


_SPLITTERS: tuple[Splitter, ...] = (
    *(partial(_split_on, separator) for separator in "\t;,"),
    _split_spaced_paths,
    _split_on_spaces,
)


def _exists(root: Path, cell: str) -> bool:
    return os.path.isfile(os.path.join(root, locate(root, cell)))


def _names_a_file(root: Path, line: str) -> bool:
    return any(_exists(root, split(line)[0]) for split in _SPLITTERS)
