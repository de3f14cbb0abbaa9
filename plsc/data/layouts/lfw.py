"""LFW's and RFW's pairs: `name i j` for one person, and `name i other j` for two."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from plsc.data.formats.pair_files import ADVICE
from plsc.data.formats.text_table import count_paths, exists, first_lines, locate, read_lines
from plsc.data.images.decoding import IMAGE_SUFFIXES
from plsc.data.pairs import FOLDS, Pair, PairSet, pairs_of_files
from plsc.errors import UserError

# What the folder of people is called in LFW's own archives, and in most copies.
_FOLDERS = ("lfw", "lfw_funneled", "lfw-deepfunneled", "images")
_HEADER = re.compile(r"\s*([0-9]{1,9})(?:[\s,;]+([0-9]{1,9}))?[\s,;]*")
_GAP = re.compile(r"([\s,;]+)")
_SHOT = re.compile(r"[0-9]{1,9}")


def is_lfw(file: Path) -> bool:
    lines = first_lines(file)
    return not any(map(count_paths, lines)) and any(any(_readings(line)) for line in lines[:20])


def read_lfw(file: Path, name: str, roots: Sequence[Path]) -> PairSet:
    lines = [(number, line.replace('"', "")) for number, line in read_lines(file) if line[0] != "#"]
    header = _HEADER.fullmatch(lines[0][1]) if lines else None
    entries = []
    for number, line in lines[1:] if header else lines:
        readings = list(_readings(line))
        if not readings:
            raise UserError(f"{file} line {number}: expected 'name i j' or 'name i other j': {line[:100]!r}")
        entries.append((number, readings))
    announced = 2 * int(header[1]) * int(header[2] or 1) if header else len(entries)
    if not entries or len(entries) != announced:
        raise UserError(f"{file} line 1 announces {announced} pairs, but {len(entries)} follow")
    root, suffix = _place_of_images(file, roots, *entries[0])
    pairs = []
    for number, readings in entries:
        options = [[locate(root, stem + suffix) for stem in stems] for stems in readings]
        paths = next((pair for pair in options if all((root / path).is_file() for path in pair)), options[0])
        is_same = os.path.dirname(paths[0]) == os.path.dirname(paths[1])
        pairs.append(Pair(f"{file} line {number}", paths, is_same))
    folds = FOLDS
    if header and header[2] and int(header[1]) > 1:
        folds = int(header[1])
    return pairs_of_files(name, root, pairs, folds)


def _place_of_images(
    file: Path, roots: Sequence[Path], line: int, readings: list[list[str]]
) -> tuple[Path, str]:
    """The folder of people and the images' ending. RFW has txts/GROUP/GROUP_pairs.txt and data/GROUP."""
    of_rfw = Path(os.path.abspath(file.parent / "../../data" / file.absolute().parent.name))
    suffixes = (*IMAGE_SUFFIXES, *map(str.upper, IMAGE_SUFFIXES))
    for root in roots:
        own = [root / name for name in _FOLDERS]
        if root == file.parent:
            own.append(of_rfw)
        for places in ([root], own):
            tried = product(places, readings, reversed(suffixes))
            found = {place: suffix for place, (stem, _), suffix in tried if exists(place, stem + suffix)}
            if len(found) > 1:
                raise UserError(f"{file}: {' and '.join(map(str, found))} each hold its images. {ADVICE}")
            if found:
                return found.popitem()
    raise UserError(f"{file} line {line}: {readings[0][0]}.jpg is not in {roots[0]}. {ADVICE}")


def _readings(line: str) -> Iterator[list[str]]:
    """The two images in each way to read the line. Names hold spaces and numbers, so the files decide."""
    parts = _GAP.split(re.sub(r"^\s+|[\s,;]+$", "", line))  # words, with the gaps between them
    if len(parts) < 5 or not _SHOT.fullmatch(parts[-1]):
        return
    for at in range(2, len(parts) - 2, 2):
        if _SHOT.fullmatch(parts[at]):
            person = "".join(parts[: at - 1])
            other = "".join(parts[at + 2 : -2])
            shots = (person, parts[at]), (other or person, parts[-1])
            yield [f"{who}/{who}_{int(shot):04d}" for who, shot in shots]
