"""From a reader's rows to a dataset's index: splits, cameras, junk and classes, the same for every reader."""

import os

import numpy as np

from plsc.data import cameras, index_cache, labels, splits
from plsc.data.hints import NO_COLUMN, PATH_COLUMN, Hints, Use
from plsc.data.images.sources import pack_paths
from plsc.data.rows import GALLERY, QUERY, Column, Rows
from plsc.errors import UserError

_FEW_LABELS = 32


def index_of(rows: Rows, hints: Hints, with_paths: bool = True) -> index_cache.Arrays:
    """The rows that the use takes, in the order of their classes. Every other row is counted."""
    if not len(rows):
        raise UserError(f"{rows.source}: there are no images")
    _ask_about_an_assumed_label(rows, hints)
    _ask_about_labels_across_folders(rows, hints)
    _read_splits_in_paths(rows, hints)
    _ask_about_spare_columns(rows, hints)
    kept = _of_the_split(rows, hints)
    cameras.read_file_names(rows, kept, hints)
    kept = _labelled(rows, kept, hints)
    if any(rows.cameras.texts) and not hints.literal_labels:
        kept = _without(rows, kept, rows.labels.mapped(cameras.JUNK.__contains__), "of identity -1")
    roles = _roles(rows, kept) if hints.use is not Use.TRAINING else None
    if roles is not None:
        wanted = GALLERY if hints.use is Use.GALLERY else GALLERY | QUERY
        kept = _without(rows, kept, roles & wanted == 0, "that are not in the gallery")
    order, index = labels.grouped(rows, kept, hints)
    kept = kept[order]
    for name, numbers in rows.places.items():
        index[name] = np.asarray(numbers)[kept].astype(np.min_scalar_type(max(numbers)))
    if hints.camera_column != NO_COLUMN:
        taken_by = cameras.numbers_of(rows, kept)
        if taken_by is not None:
            index["cameras"] = taken_by
    if roles is not None:
        index["roles"] = roles[kept]
    if with_paths:
        index["text"], index["bounds"] = pack_paths(map(rows.encoded_path, kept.data))
    return index | {"left_out": np.array(rows.left_out, str), "are_folders": np.array([rows.are_folders])}


def _ask_about_an_assumed_label(rows: Rows, hints: Hints) -> None:
    name = rows.assumed_label
    values = [text.lower() for text in rows.labels.texts] if name else []
    is_split = splits.words_in(name) or all(value in (*splits.WORDS, "true", "false") for value in values)
    otherwise = "--split_column" if is_split else "--camera_column"
    if values and (is_split or all(map(cameras.WRITTEN.fullmatch, values))):
        hints.ask(
            f"{rows.source}: the column {name} has the values {splits.shown(values)}. Give "
            f"--label_column {name} if those are the classes, or else {otherwise} {name}"
        )


def _ask_about_labels_across_folders(rows: Rows, hints: Hints) -> None:
    """Ask if the label has few values, such as photographers, while many folders could be the classes."""
    if not rows.assumed_label or len(rows.labels.numbers) > _FEW_LABELS:
        return
    folders = Column(map(os.path.dirname, rows.paths()))
    has_more_folders = len(folders.numbers) > len(rows.labels.numbers)
    if has_more_folders and cameras.varies_in_a_class(rows.labels.codes, folders.codes):
        hints.ask(
            f"{rows.source}: the column {rows.assumed_label} has only the values "
            f"{splits.shown(rows.labels.texts)}, across {len(folders.numbers):,} folders. "
            f"Give --label_column {rows.assumed_label} if those are the classes, "
            f"or --label_column {PATH_COLUMN} if the folders are"
        )


def _read_splits_in_paths(rows: Rows, hints: Hints) -> None:
    """A table without a column of splits may list images from the folders of several."""
    if rows.known_splits or rows.are_folders or any(rows.splits.texts):
        return
    if hints.split_column != PATH_COLUMN and (hints.split_column or not rows.has_in_a_path("train")):
        return
    folders = Column(map(os.path.dirname, rows.paths()))
    named = {folder: splits.split_named(folder.split("/")) for folder in folders.texts}
    found = set(named.values())
    if hints.split_column == PATH_COLUMN:
        rows.splits = folders.renamed(named)
    elif found & set(splits.TRAINING) and found - {"", *splits.TRAINING}:
        hints.ask(
            f"{rows.source} lists images in the folders {splits.shown(found - {''})}. Give --split_column "
            f"{PATH_COLUMN} if those are splits, or --split_column {NO_COLUMN} to read all rows"
        )


def _ask_about_spare_columns(rows: Rows, hints: Hints) -> None:
    lacks_splits = not hints.split_column and not any(rows.splits.texts)
    lacks_cameras = not hints.camera_column and not any(rows.cameras.texts) and hints.use is Use.VALIDATION
    for name, column in rows.spare.items():
        values = column.texts
        has_split_words = any(value.lower() in splits.WORDS for value in values)
        if not (has_split_words or 2 * len(values) <= len(rows)) or len(values) == 1:
            continue
        if not has_split_words and cameras.is_one_to_one(column.codes, rows.labels.codes):
            continue  # The column only renames the labels.
        flags = ["--split_column"] if lacks_splits else []
        if lacks_cameras and cameras.varies_in_a_class(column.codes, rows.labels.codes):
            flags.append("--camera_column")
        if flags:
            are_known = all(value.lower() in splits.WORDS for value in values)
            which = "" if are_known else f" with {hints.split_flag} VALUE"
            meanings = {"--split_column": f"{which} if it holds splits", "--camera_column": " for cameras"}
            offers = [f"{flag} {name}{meanings[flag]}" for flag in flags]
            hints.ask(
                f"{rows.source}: the column {name} has the values {splits.shown(values)}, and is not used. "
                f"Give {', or '.join(offers)}; to ignore it, give "
                f"{' '.join(f'{flag} {NO_COLUMN}' for flag in flags)}"
            )


def _of_the_split(rows: Rows, hints: Hints) -> np.ndarray:
    sizes = rows.splits.sizes()
    chosen = splits.chosen(rows.source, sizes, hints, rows.known_splits)
    rows.left_out += splits.left_out(sizes, chosen, "image(s)")
    return np.flatnonzero(rows.splits.mapped(chosen.__contains__))


def _labelled(rows: Rows, kept: np.ndarray, hints: Hints) -> np.ndarray:
    is_loose = ~rows.labels.mapped(bool)
    loose = kept[is_loose[kept]]
    if not len(loose):
        return kept
    if not rows.are_folders:
        raise UserError(f"{rows.where(loose[0])}: expected a path and a label, but its label is missing")
    if hints.use is Use.GALLERY:
        names = rows.labels.texts
        stems = (os.path.splitext(os.path.basename(path))[0] for path in rows.paths())
        rows.labels = Column(names[code] or stem for code, stem in zip(rows.labels.codes, stems, strict=True))
        return kept
    if len(loose) == len(kept):
        raise UserError(
            f"{rows.source} has images but no labels: expected a folder for each class, or a list as "
            f"{hints.list_flag}"
        )
    if 2 * len(loose) > len(kept) and hints.layout != "folders":
        hints.ask(
            f"{rows.source}: most images, such as {rows.path(loose[0])!r}, are outside the class folders. "
            f"Give their list as {hints.list_flag}, or --layout folders to leave them out"
        )
    return _without(rows, kept, is_loose, "outside the class folders")


def _without(rows: Rows, kept: np.ndarray, is_unwanted: np.ndarray, reason: str) -> np.ndarray:
    rest = kept[~is_unwanted[kept]]
    if not len(rest):
        raise UserError(f"{rows.source} has only images {reason}")
    if len(rest) < len(kept):
        rows.left_out.append(f"{len(kept) - len(rest):,} image(s) {reason}")
    return rest


def _roles(rows: Rows, kept: np.ndarray) -> np.ndarray | None:
    """The role of every row, or None if the kept rows are not divided into queries and a gallery."""
    roles = np.asarray(rows.roles)
    if not roles[kept].any():
        roles = rows.splits.mapped(lambda split: splits.ROLES.get(split, GALLERY)).astype(np.int8)
    return None if (roles[kept] == roles[kept[0]]).all() else roles
