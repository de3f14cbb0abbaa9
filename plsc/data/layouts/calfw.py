"""CALFW and CPLFW: two lines of `Name_N.jpg fold` make a pair, and fold 0 means different people."""

import os
from collections.abc import Sequence
from pathlib import Path

from plsc.data.formats.pair_files import ADVICE, in_twos
from plsc.data.formats.text_table import count_paths, open_table, read_lines
from plsc.data.hints import Hints
from plsc.data.pairs import FOLDS, Pair, PairSet, pairs_of_files

NAMES = ("calfw", "cplfw")
_FOLDER = "aligned images"
_FOLDS = {str(fold) for fold in range(FOLDS + 1)}


def is_calfw(file: Path, hints: Hints) -> bool:
    """A label list has the same two columns. The signature is that the names agree with the answers."""
    if hints.layout in NAMES:
        return True
    if hints.label_column and not hints.is_in_training:
        return False
    lines = _lines_in_twos(file)
    if len(lines) < 2 * FOLDS:
        return False
    is_same = [line.split()[-1] != "0" for line in lines[::2]]
    if 2 * sum(is_same) != len(is_same) or not is_same[0]:
        return False
    people = [os.path.basename(line.rsplit(maxsplit=1)[0]).rpartition("_")[0] for line in lines]
    if is_same != [first == second for first, second in zip(people[::2], people[1::2], strict=True)]:
        hints.ask(
            f"{file} could hold pairs of two lines each, as CALFW's does. Give --layout calfw if it does, or "
            "--label_column 2 if the numbers are classes"
        )
        return False
    return True


def _lines_in_twos(file: Path) -> list[str]:
    """All lines, if each has a path and a fold, which every second one repeats. Otherwise none."""
    lines: list[str] = []
    for _, line in read_lines(file):
        fold = line.split()[-1]
        if fold not in _FOLDS or count_paths(line) != 1:
            return []
        if len(lines) % 2 and fold != lines[-1].split()[-1]:
            return []
        lines.append(line)
    return [] if len(lines) % 2 else lines


def read_calfw(file: Path, name: str, roots: Sequence[Path]) -> PairSet:
    table = open_table(file, [*roots, file.parent / _FOLDER], 1, ADVICE)
    rows = []
    folds = []
    for line, cells in table.rows():
        if len(cells) != 2 or not cells[1].isdecimal():
            raise table.mistake(line, "expected a path and a fold, in two lines for each of the pairs")
        folds.append(int(cells[1]))
        rows.append(Pair(f"{file} line {line}", cells[:1], folds[-1] > 0))
    # The pairs of one person come first, in the order of their folds. Fold 0 comes last.
    by_fold = sorted(zip(folds[::2], in_twos(rows), strict=True), key=lambda each: (not each[0], each[0]))
    return pairs_of_files(name, table.root, [pair for _, pair in by_fold])
