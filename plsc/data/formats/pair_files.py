"""Files of pairs: InsightFace's .bin, lists of two paths, and tables with two rows for each pair."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from plsc.data import splits
from plsc.data.columns import ANSWER_HEADINGS, LABEL_HEADINGS, SPLIT_HEADINGS, column_called, truth
from plsc.data.formats.pickles import MAX_PICKLE_BYTES, BadPickle, as_image_bytes, as_list, load_plain_data
from plsc.data.formats.text_table import Table, cells_of, count_paths, first_lines, open_table
from plsc.data.hints import NO_COLUMN, Ambiguous, Hints, Use
from plsc.data.images.sources import ImageSource
from plsc.data.left_out import report_left_out
from plsc.data.pairs import Pair, PairSet, number_distinct, pairs_of_files
from plsc.errors import UserError

ADVICE = "Give the folder with the images of these pairs as --data_dir, or in training as --val_dir"
_NO_SECOND_IMAGE = re.compile("mask|thumb|segment|depth|preview")
_OPPOSITE = re.compile("diff|not|impost|mismatch|negative", re.IGNORECASE)


class _HeldImages(ImageSource):
    def __init__(self, file: Path, encoded: list[bytes], places: np.ndarray) -> None:
        self._file = file
        self._encoded = encoded
        self._places = places

    def __len__(self) -> int:
        return len(self._encoded)

    def read(self, index: int) -> bytes:
        return self._encoded[index]

    def describe(self, index: int) -> str:
        return f"{self._file} image {np.argmax(self._places.ravel() == index)}"


def pairs_of_images(file: Path, name: str, images: Sequence[bytes], same: Sequence[bool]) -> PairSet:
    distinct, pairs = number_distinct(images)
    return PairSet(name, _HeldImages(file, distinct, pairs), pairs, np.array(same, bool)).mixed()


def read_bin(file: Path, name: str) -> PairSet:
    if file.stat().st_size > MAX_PICKLE_BYTES:
        raise UserError(f"{file} is above the limit of {MAX_PICKLE_BYTES >> 30} GiB; use a pair list")
    try:
        content = as_list(load_plain_data(file.read_bytes()))
        if len(content) != 2:
            raise BadPickle("the pickle does not hold (images, issame)")
        images, same = map(as_list, content)
        if not same or len(images) != 2 * len(same):
            raise BadPickle(f"{len(images)} images do not make {len(same)} pairs" if same else "no pairs")
        if not all(isinstance(answer, int | float) and answer in (0, 1) for answer in same):
            raise BadPickle("issame holds something other than true and false")
        objects = {id(image): image for image in images}  # A pickle can name one object many times.
        encoded = {key: as_image_bytes(image) for key, image in objects.items()}
    except BadPickle as error:
        raise UserError(f"{file}: {error}") from None
    return pairs_of_images(file, name, [encoded[id(image)] for image in images], same)


def is_pair_list(file: Path) -> bool:
    """Under a header, a second path may be a mask or a thumbnail, so each row must also have an answer."""
    lines = first_lines(file)
    first = next((at for at, line in enumerate(lines) if count_paths(line)), None)
    if first is None:
        return False
    header = [cell.lower() for cell in cells_of(lines[first - 1])] if first else []
    if set(header) & set(ANSWER_HEADINGS):
        return True
    if count_paths(lines[first]) != 2 or any(map(_NO_SECOND_IMAGE.search, header)):
        return False
    answers = ([truth(cell) for cell in cells_of(line)] for line in lines[first:])
    return len(header) < 3 or all(True in row or False in row for row in answers)


def read_pair_list(file: Path, name: str, roots: Sequence[Path], hints: Hints) -> PairSet:
    counts = map(count_paths, first_lines(file))
    paths_in_first_row = next(count for count in counts if count)
    paths_a_row = min(paths_in_first_row, 2)
    table = open_table(file, roots, paths_a_row, ADVICE)
    split = _split_column(table.header, table.other_columns, hints)
    free = [at for at in table.other_columns if at != split]
    answer = _answer_column(table, free, hints)
    if table.header and _OPPOSITE.search(table.header[answer]):
        raise UserError(
            f"{file}: the column {table.header[answer]} must be 1 for the same identity; turn it round, "
            "and call it `same`"
        )
    cells = [cells for _, cells in table.rows()]
    others = [at for at in table.other_columns if at != answer]
    is_scored = in_the_split(file, table.header, others, cells, hints)
    rows = list(compress(_answered_rows(table, answer), is_scored))
    return pairs_of_files(name, table.root, rows if paths_a_row == 2 else in_twos(rows))


def in_twos(rows: Sequence[Pair]) -> list[Pair]:
    """Make a pair of every two rows, for a table with one image in each row."""
    if len(rows) % 2:
        raise UserError(f"{rows[-1].place}: each of the pairs takes two rows, and this one is left over")
    for first, second in zip(rows[::2], rows[1::2], strict=True):
        if first.is_same != second.is_same:
            raise UserError(f"{second.place}: each of the pairs takes two rows, with the same answer in both")
    return [
        first._replace(paths=[*first.paths, *second.paths])
        for first, second in zip(rows[::2], rows[1::2], strict=True)
    ]


def in_the_split(
    file: Path, header: Sequence[str], among: Sequence[int], rows: Sequence[Sequence[str]], hints: Hints
) -> list[bool]:
    """For each row of a table of pairs, whether it is to be scored."""
    column = _split_column(header, among, hints)
    if column is None and hints.split_column != NO_COLUMN:
        for at in among:
            values = {cells[at].lower() for cells in rows}
            if len(values) > 1 and values & set(splits.WORDS):
                hints.ask(
                    f"{file}: column {at + 1} seems to hold splits; give --split_column {at + 1}, or "
                    "--split_column none"
                )
    found = ["" if column is None else cells[column].lower() for cells in rows]
    if column is None and hints.is_in_training:
        return [True] * len(rows)
    kept = splits.chosen(file, set(found), replace(hints, use=Use.VALIDATION))
    report_left_out(file, splits.left_out(Counter(found), kept, "row(s)"))
    return [split in kept for split in found]


def _split_column(header: Sequence[str], among: Sequence[int], hints: Hints) -> int | None:
    if hints.split_column == NO_COLUMN:
        return None
    return _first_column((hints.split_column, *SPLIT_HEADINGS), header, among)


def _first_column(names: Sequence[str | None], header: Sequence[str], among: Sequence[int]) -> int | None:
    """The column of the first of `names` that the table has."""
    for name in filter(None, names):
        column = column_called(name, header, among)
        if column is not None:
            return column
    return None


def _answer_column(table: Table, others: Sequence[int], hints: Hints) -> int:
    if len(others) == 1:
        return others[0]
    usual = (*ANSWER_HEADINGS, *LABEL_HEADINGS) if hints.is_in_training or not hints.label_column else ()
    column = _first_column((hints.label_column, *usual), table.header, others)
    if column is not None:
        return column
    choices = " or ".join(str(at + 1) for at in others)
    advice = f"give the column of the answer as --label_column {choices}" if others else "add the answer"
    raise Ambiguous(f"{table.file} line {table.first_line}: expected two paths and 1 or 0; {advice}")


def _answered_rows(table: Table, column: int) -> Iterator[Pair]:
    for line, cells in table.rows():
        is_same = truth(cells[column])
        if is_same is None:
            raise table.mistake(line, f"expected 1 (same) or 0 (different), found {cells[column][:60]!r}")
        yield Pair(f"{table.file} line {line}", [cells[at] for at in table.path_columns], is_same)
