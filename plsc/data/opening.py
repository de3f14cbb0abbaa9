"""Recognise what kind of set a path holds, and check what its reader hands over."""

import logging
import os
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

import numpy as np

from plsc.data.dataset import Hints, StoredDataset, join
from plsc.data.formats.folders import Tree, open_folder_tree
from plsc.data.formats.label_list import ListedImages, open_label_list
from plsc.data.formats.market import TRAINING_FOLDER, open_market
from plsc.data.formats.record_set import open_record_set
from plsc.data.formats.rendered import MARKER, open_rendered
from plsc.data.formats.shards import ShardImages
from plsc.data.formats.tar import TAR_SUFFIXES, open_tar_shards
from plsc.data.formats.text_table import LIST_SUFFIXES
from plsc.data.images.sources import ImageFiles, JoinedImages
from plsc.data.names import ClassNames
from plsc.declarations.values import PathNames, as_paths
from plsc.errors import UserError
from plsc.importing import require_extra

log = logging.getLogger(__name__)


def _open_parquet(root: Path, files: list[Path], hints: Hints) -> StoredDataset:
    require_extra("parquet", "pyarrow")
    from plsc.data.formats.parquet import open_parquet

    return open_parquet(root, files, hints)


# The signatures: a file's ending, or a file's name in a folder. Any other folder holds shards or classes.
_READERS: dict[tuple[str, ...], Callable[[Path, Hints], StoredDataset]] = {
    (".rec",): lambda file, _: open_record_set(file),
    LIST_SUFFIXES: lambda file, hints: open_label_list(file.parent, file, hints),
    TAR_SUFFIXES: lambda file, hints: open_tar_shards(file.parent, [file], hints),
    (".parquet",): lambda file, hints: _open_parquet(file.parent, [file], hints),
    (MARKER,): lambda file, _: open_rendered(file.parent),
}
_USUAL_NAMES = (MARKER, "train.rec", "label.txt")
SET_SUFFIXES = sum(_READERS, ())


def open_dataset(
    data_dirs: PathNames,
    label_file: PathNames | None = None,
    num_classes: int | None = None,
    hints: Hints = Hints(),
) -> StoredDataset:
    """Open RecordIO sets, label lists, shards and class-per-folder trees as one set.

    `label_file` is one list for each of `data_dirs`, or one name to look for in each of them.
    """
    roots = [Path(os.path.abspath(path)) for path in as_paths(data_dirs)]
    lists: list[Path | None] = [*as_paths(label_file)] or [None]
    if not roots:
        raise UserError("data_dir is not set")
    if len(lists) not in (1, len(roots)):
        raise UserError(f"label_file names {len(lists)} lists for {len(roots)} folders in data_dir")
    try:
        sets = [(root, file and _find_list(root, file)) for root, file in zip(roots, cycle(lists))]
        if len({(root.resolve(), file) for root, file in sets}) < len(sets):
            raise UserError("data_dir names one set twice, which would duplicate every class")
        parts = [_open(root, file, hints).marked() for root, file in sets]
    except OSError as error:
        raise UserError(f"{error.filename or 'data_dir'}: {error.strerror}") from None
    for root, part in zip(roots, parts, strict=True):
        if part.left_out:
            log.warning("%s: left out %s", root, "; ".join(part.left_out))
    dataset = join(parts).with_num_classes(num_classes) if num_classes else join(parts)
    if num_classes and num_classes > len(dataset.class_ends):
        log.warning(
            f"num_classes is {num_classes:,}, but the data has images of {len(dataset.class_ends):,} "
            "classes; the others cost time and memory and are never a target. Leave num_classes out to take "
            "the data's"
        )
    return dataset


def open_unlabelled(data_dirs: PathNames) -> StoredDataset | None:
    """All images as one class, if each of the folders holds images and nothing that could label them."""
    roots = [Path(os.path.abspath(path)) for path in as_paths(data_dirs)]
    if not all(root.is_dir() and not any(root.glob("[!.]*/")) for root in roots):
        return None
    trees = list(map(Tree, roots))
    if not all(tree.listings and not tree.files(SET_SUFFIXES) and not open_market(tree) for tree in trees):
        return None
    for tree in (tree for tree in trees if tree.left_out()):
        log.warning("%s: left out %s", tree.root, "; ".join(tree.left_out()))
    images = JoinedImages([ImageFiles.of(tree.names(""), tree.root) for tree in trees])
    return StoredDataset(images, ClassNames.of(roots[0].name, range(1)), np.array([len(images)]))


def refuse_unused(hints: Hints, dataset: StoredDataset) -> None:
    has_columns = any(isinstance(each, ListedImages | ShardImages) for each in dataset.sources)
    if hints.label_column and not has_columns:
        raise UserError("label_column is set, but the data is neither a label list nor shards")
    if hints.class_depth and ImageFiles not in map(type, dataset.sources):
        raise UserError("class_depth is set, but the data is not a folder per class")


def why_not_for_training(dataset: StoredDataset) -> str | None:
    """Labels that cannot be what the user meant."""
    example = f"{dataset.describe(0)} has the label {dataset.class_names[int(dataset.class_ids[0])]!r}"
    if len(dataset.class_ends) == 1:
        return f"all images are of one class ({example}); if a list labels them, give it as --label_file"
    if len(dataset.class_ends) == len(dataset):
        return (
            f"every class has only one image ({example}). Give the right --label_column or --class_depth, "
            f"or --num_classes {dataset.num_classes} if that is what you mean"
        )
    return None


def _find_list(root: Path, label_file: Path) -> Path:
    found = [path.absolute() for path in (root / label_file, label_file) if path.is_file()]
    if not found:
        raise UserError(f"label_file {label_file} does not exist, here or in {root}")
    if not found[0].samefile(found[-1]):
        raise UserError(f"label_file {label_file} could be {found[0]} or {found[1]}; give its full path")
    return found[0]


def _open(root: Path, label_file: Path | None, hints: Hints) -> StoredDataset:
    if not root.exists():
        raise UserError(f"data_dir {root} does not exist")
    if root.is_file():
        for suffixes, reader in _READERS.items():
            if root.name.lower().endswith(suffixes):
                return reader(root, hints)
        raise UserError(f"data_dir {root} is not a folder, a label list, or a .rec, .tar or .parquet file")
    if label_file:
        return open_label_list(root, label_file, hints)
    files = [root / name for name in _USUAL_NAMES if (root / name).is_file()][:1]
    files = files or [path for path in root.glob("[!.]*.rec") if path.is_file()]
    if len(files) > 1:
        raise UserError(f"data_dir {root} has several .rec files and no train.rec; name the files themselves")
    if files:
        return _open(files[0], None, hints)
    if (root / TRAINING_FOLDER).is_dir() and not hints.earlier_rules:
        return _open(root / TRAINING_FOLDER, None, hints)
    tree = Tree(root)
    if not hints.earlier_rules and (market := open_market(tree)):
        return market
    tars, tables = tree.files(TAR_SUFFIXES), tree.files((".parquet",))
    # img2dataset writes a table of notes beside each tar file or folder of images.
    notes = [table for table in tables if table.with_name(f"{table.stem}_stats.json").exists()]
    # Class folders beside an archive were unpacked from it. One folder of pictures only illustrates it.
    if not notes and (not tars + tables or len(tree.listings.keys() - {""}) > 1):
        return open_folder_tree(tree, hints)
    if tars and any(table.with_suffix(".tar") not in tars for table in tables):
        raise UserError(f"data_dir {root} has both tar and parquet files; keep them in separate folders")
    return open_tar_shards(root, tars, hints) if tars else _open_parquet(root, tables, hints)
