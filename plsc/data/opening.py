"""Opening the datasets that a user names, as one."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations, islice
from pathlib import Path

import numpy as np

from plsc.data.cameras import known_name
from plsc.data.dataset import StoredDataset, join
from plsc.data.formats.folders import Tree
from plsc.data.formats.label_list import ListedImages
from plsc.data.formats.shards import ShardImages
from plsc.data.formats.text_table import LIST_SUFFIXES, cells_of, count_paths, read_lines
from plsc.data.hints import NO_COLUMN, PATH_COLUMN, Hints
from plsc.data.images.sources import ImageFiles, JoinedImages
from plsc.data.left_out import report_left_out
from plsc.data.names import ClassNames
from plsc.data.recognising import SET_SUFFIXES, read_set
from plsc.errors import UserError
from plsc.settings.values import PathNames, as_paths

log = logging.getLogger(__name__)

_COMPARED_LINES = 20_000


def open_dataset(
    data_dirs: PathNames,
    label_file: PathNames | None = None,
    num_classes: int | None = None,
    hints: Hints = Hints(),
) -> StoredDataset:
    """Open RecordIO sets, label lists, shards, class-per-folder trees and public sets as one set.

    `label_file` is one list for each of `data_dirs`, one name to look for in each, or the lists of one
    folder.
    """
    with reporting_files():
        sets = _with_their_lists([Path(os.path.abspath(path)) for path in as_paths(data_dirs)], label_file)
        _ask_about_lists_of_one_folder(sets, hints)
        dataset = join([open_one(root, hints, lists).marked() for root, lists in sets])
    if num_classes:
        dataset = dataset.with_num_classes(num_classes)
    if num_classes and num_classes > len(dataset.class_ends):
        log.warning(
            f"num_classes is {num_classes:,}, but the data has images of {len(dataset.class_ends):,} "
            "classes; the others cost time and memory and are never a target. Leave num_classes out to take "
            "the data's"
        )
    return dataset


def open_one(
    place: Path, hints: Hints, lists: Sequence[Path] = (), roots: Sequence[Path] = ()
) -> StoredDataset:
    """If `place` is a list, its paths start from one of `roots`, or else from its own folder."""
    place = Path(os.path.abspath(place))
    dataset = read_set(place, list(lists), roots, hints)
    if hints.camera_column == NO_COLUMN:
        dataset.cameras = None
    report_left_out(place, dataset.left_out)
    return dataset


@contextmanager
def reporting_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{error.filename or 'data_dir'}: {error.strerror}") from None


def open_unlabelled(data_dirs: PathNames) -> StoredDataset | None:
    """All images as one class, if each of the folders holds images and nothing that could label them."""
    roots = [Path(os.path.abspath(path)) for path in as_paths(data_dirs)]
    if not all(root.is_dir() and not any(root.glob("[!.]*/")) for root in roots):
        return None
    trees = list(map(Tree, roots))
    for tree in trees:
        has_labels = tree.files(SET_SUFFIXES) or (tree.root / "label.txt").exists()
        if has_labels or all(map(known_name, tree.paths())):
            return None
    for tree in trees:
        report_left_out(tree.root, tree.left_out())
    images = JoinedImages([ImageFiles.of(tree.paths(), tree.root) for tree in trees])
    return StoredDataset(images, ClassNames.of(roots[0].name, range(1)), np.array([len(images)]))


def refuse_unused(hints: Hints, dataset: StoredDataset) -> None:
    has_columns = any(isinstance(each, ListedImages | ShardImages) for each in dataset.sources)
    for name in ("label_column", "split_column", "camera_column"):
        if getattr(hints, name) not in (None, NO_COLUMN, PATH_COLUMN) and not has_columns:
            raise UserError(f"{name} is set, but the data is neither a label list nor shards")
    if hints.class_depth and not dataset.has_class_folders:
        raise UserError("class_depth is set, but the data is not a folder per class")


def why_not_for_training(dataset: StoredDataset) -> str | None:
    """Say why the labels cannot be what the user meant, or return None."""
    example = f"{dataset.describe(0)} has the label {dataset.class_names[int(dataset.class_ids[0])]!r}"
    if len(dataset.class_ends) == 1:
        return f"all images are of one class ({example}); if a list labels them, give it as --label_file"
    if len(dataset.class_ends) == len(dataset):
        return (
            f"every class has only one image ({example}). Give the right --label_column (`path` for a "
            f"list's folders) or --class_depth, or --num_classes {dataset.num_classes} if you mean that"
        )
    return None


def _with_their_lists(roots: list[Path], label_file: PathNames | None) -> list[tuple[Path, list[Path]]]:
    names = as_paths(label_file)
    if not roots:
        raise UserError("data_dir is not set")
    if len(roots) == 1 or len(names) < 2:
        sets = [(root, [_find_list(root, name) for name in names]) for root in roots]
    elif len(names) == len(roots):
        sets = [(root, [_find_list(root, name)]) for root, name in zip(roots, names, strict=True)]
    else:
        raise UserError(f"label_file names {len(names)} lists for {len(roots)} folders in data_dir")
    named = [(root.resolve(), file.resolve()) for root, lists in sets for file in lists or [root]]
    if len(set(named)) < len(named):
        raise UserError("data_dir names one set twice, which would duplicate every class")
    return sets


def _find_list(root: Path, label_file: Path) -> Path:
    found = [Path(os.path.abspath(path)) for path in (root / label_file, label_file) if path.is_file()]
    if not found:
        raise UserError(f"label_file {label_file} does not exist, here or in {root}")
    if not found[0].samefile(found[-1]):
        raise UserError(f"label_file {label_file} could be {found[0]} or {found[1]}; give its full path")
    return found[0]


def _ask_about_lists_of_one_folder(sets: list[tuple[Path, list[Path]]], hints: Hints) -> None:
    """The classes of several datasets are kept apart, which is wrong if they list the same folders."""
    listed = [(root, lists[0]) for root, lists in sets if lists]
    listed += [
        (root.parent, root) for root, _ in sets if root.suffix.lower() in LIST_SUFFIXES and root.is_file()
    ]
    for (root, first), (other, second) in combinations(listed, 2):
        if root.resolve() == other.resolve() and _folders_in(first) & _folders_in(second):
            hints.ask(
                f"{first} and {second} list images of the same folders, and as two datasets their classes "
                f"would be kept apart. To read them as one, give {root} once, with both as --label_file. If "
                "equal labels are different classes, change the labels of one list first"
            )


def _folders_in(file: Path) -> set[str]:
    lines = (line for _, line in islice(read_lines(file), _COMPARED_LINES))
    return {os.path.dirname(cell) for line in lines for cell in cells_of(line) if count_paths(cell)}
