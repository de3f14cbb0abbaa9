"""Making one class of each pair in a table, as `plsc dataset duplicates` writes and a person edits it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from plsc.data.dataset import StoredDataset, group_by_class
from plsc.data.formats.text_table import read_lines, split_line
from plsc.data.images.sources import SelectedImages
from plsc.data.names import ClassNames, as_array
from plsc.errors import UserError

COLUMNS = ("first", "second")


def merged(dataset: StoredDataset, file: Path, is_verified: bool = False) -> tuple[StoredDataset, np.ndarray]:
    """A group takes the name of its first class. Also returns the new id of each class.

    Earlier releases numbered sets of one name in their order. Such numbers are accepted only with
    `is_verified`, which says that the caller checks the result.
    """
    names = dataset.class_names
    into = np.arange(dataset.num_classes)

    def root(class_id: int) -> int:
        while into[class_id] != class_id:
            into[class_id] = into[into[class_id]]
            class_id = int(into[class_id])
        return class_id

    for pair in _read_pairs(file, names, is_verified):
        first, second = sorted(map(root, pair))
        into[second] = first
    while (into[into] != into).any():
        into = into[into]
    stays = into == np.arange(len(into))
    if np.count_nonzero(stays[dataset.class_ids]) < 2:
        raise UserError(f"{file} joins all classes into one; was its threshold too low?")
    new_ids = (np.cumsum(stays) - 1)[into]
    order, class_ids, ends = group_by_class(new_ids[dataset.labels])
    result = StoredDataset(SelectedImages(dataset.images, order), _only(names, stays), ends, class_ids)
    return result, new_ids


def _only(names: ClassNames, stays: np.ndarray) -> ClassNames:
    parts = np.split(stays, np.cumsum([len(labels) for _, labels in names.sets]))
    sets = [(name, as_array(labels)[part]) for (name, labels), part in zip(names.sets, parts, strict=False)]
    kept = [at for at, (_, labels) in enumerate(sets) if len(labels)]
    return replace(
        names, sets=tuple(sets[at] for at in kept), marks=tuple(names.set_marks()[at] for at in kept)
    )


def _read_pairs(file: Path, names: ClassNames, by_order: bool) -> list[list[int]]:
    try:
        rows = list(_rows(file))
    except OSError as error:
        raise UserError(f"merge_classes: cannot read {file}: {error.strerror}") from None
    cells = [cell for _, pair in rows for cell in pair]
    found = np.full(len(cells), -1)
    for texts in (cells, [cell.strip() for cell in cells]):
        # A name that starts like a formula was written with an apostrophe before it.
        for spellings in (texts, [text.removeprefix("'") for text in texts]):
            for order in {False, by_order}:
                found = np.where(found < 0, names.ids_of(spellings, order), found)
    if (found < 0).any():
        at = int(np.argmax(found < 0))
        if cells[at].strip():
            problem = f"the data has no class {cells[at]!r}"
        else:
            problem = "one of the two classes is missing"
        raise UserError(
            f"{file} line {rows[at // 2][0]}: {problem}. Its classes have names such as {names[0]!r}. If a "
            "spreadsheet has changed this one, import the columns as text"
        )
    return found.reshape(-1, 2).tolist()


def _header(file: Path, lines: Iterator[tuple[int, str]]) -> tuple[str, list[str]]:
    """Consume `lines` up to the header, and return its separator and its headings."""
    for _, line in lines:
        for separator in ",;\t":
            headings = [cell.strip().lower() for cell in split_line(line, separator)]
            if set(COLUMNS) <= set(headings):
                return separator, headings
    raise UserError(f"{file} has no header with the columns first and second")


def _rows(file: Path) -> Iterator[tuple[int, list[str]]]:
    """The line numbers and the names. The header shows the separator."""
    lines = read_lines(file)
    separator, headings = _header(file, lines)
    for number, line in lines:
        cells = split_line(line, separator) + [""] * len(headings)
        pair = [cells[headings.index(name)] for name in COLUMNS]
        if any(map(str.strip, pair)) and [cell.strip() for cell in cells[: len(headings)]] != headings:
            yield number, pair
