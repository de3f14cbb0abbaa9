"""LFW's pairs.txt: `name i j` for one person, and `name i other j` for two."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice, product
from pathlib import Path

from plsc.data.formats.text_table import count_paths, find_root, locate, read_lines
from plsc.data.images.decoding import IMAGE_SUFFIXES
from plsc.errors import UserError

FOLDS = 10

_HEADER = re.compile(r"\s*([0-9]{1,9})(?:[\s,;]+([0-9]{1,9}))?[\s,;]*")
_GAP = re.compile(r"([\s,;]+)")
_SHOT = re.compile(r"[0-9]{1,9}")

# The line, two paths, and whether they show one person.
Rows = list[tuple[int, Sequence[str], bool]]


def is_lfw(file: Path) -> bool:
    return not count_paths(file) and any(any(_readings(line)) for _, line in islice(read_lines(file), 20))


def read_lfw(file: Path, folders: Sequence[Path]) -> tuple[Path, Rows, int]:
    """The folder that the paths start from, the pairs, and the number of folds."""
    lines = [(number, line.replace('"', "")) for number, line in read_lines(file) if line[0] != "#"]
    header = _HEADER.fullmatch(lines[0][1]) if lines else None
    entries = []
    for number, line in lines[1:] if header else lines:
        if not (readings := list(_readings(line))):
            raise UserError(f"{file} line {number}: expected 'name i j' or 'name i other j': {line[:100]!r}")
        entries.append((number, readings))
    announced = 2 * int(header[1]) * int(header[2] or 1) if header else len(entries)
    if not entries or len(entries) != announced:
        raise UserError(f"{file} line 1 announces {announced} pairs, but {len(entries)} follow")
    number, readings = entries[0]
    for (stem, _), suffix in product(readings, (*IMAGE_SUFFIXES, *map(str.upper, IMAGE_SUFFIXES))):
        if root := find_root(file, folders, [stem + suffix]):
            break
    else:
        raise UserError(
            f"{file} line {number}: {readings[0][0]}.jpg is not in {folders[0]} or a folder in it"
        )
    rows: Rows = []
    for number, readings in entries:
        options = [[locate(root, stem + suffix) for stem in stems] for stems in readings]
        paths = next((pair for pair in options if all((root / path).is_file() for path in pair)), options[0])
        rows.append((number, paths, os.path.dirname(paths[0]) == os.path.dirname(paths[1])))
    return root, rows, int(header[1]) if header and header[2] and int(header[1]) > 1 else FOLDS


def _readings(line: str) -> Iterator[list[str]]:
    """The two images in each way to read the line. Names hold spaces and numbers, so the files decide."""
    parts = _GAP.split(re.sub(r"^\s+|[\s,;]+$", "", line))  # words, with the gaps between them
    if len(parts) < 5 or not _SHOT.fullmatch(parts[-1]):
        return
    for at in range(2, len(parts) - 2, 2):
        if _SHOT.fullmatch(parts[at]):
            person, other = "".join(parts[: at - 1]), "".join(parts[at + 2 : -2])
            shots = (person, parts[at]), (other or person, parts[-1])
            yield [f"{who}/{who}_{int(shot):04d}" for who, shot in shots]
