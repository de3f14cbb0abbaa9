"""Recognise what kind of training set a path holds."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from plsc.data.dataset import StoredDataset, join
from plsc.data.files import ImageFiles, Tree, open_folder_tree
from plsc.data.label_list import ListedImages, open_label_list
from plsc.data.record_set import open_record_set
from plsc.data.rendered import MARKER, open_rendered
from plsc.data.shards import ShardImages
from plsc.data.table import LIST_SUFFIXES
from plsc.data.tar_shards import TAR_SUFFIXES, open_tar_shards
from plsc.errors import UserError
from plsc.importing import require_extra

log = logging.getLogger(__name__)

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def open_dataset(
    data_dirs: Paths,
    label_file: Paths | None = None,
    is_bin: bool = False,
    num_classes: int | None = None,
    *,
    label_column: str | None = None,
    class_depth: int | None = None,
) -> StoredDataset:
    """Open RecordIO sets, label lists, shards and class-per-folder trees as one training set.

    `label_file` is one list for each of `data_dirs`, or one name to look for in each of them.
    """
    roots = [Path(os.path.abspath(path)) for path in as_paths(data_dirs)]
    lists: list[Path | None] = [*as_paths(label_file)] or [None]
    if not roots:
        raise UserError("data_dir is not set")
    if len(lists) not in (1, len(roots)):
        raise UserError(f"label_file names {len(lists)} lists for {len(roots)} folders in data_dir")
    if len(lists) == 1:
        lists *= len(roots)
    try:
        sets = [
            (root.resolve(), file and _find_list(root, file)) for root, file in zip(roots, lists, strict=True)
        ]
        if len(set(sets)) < len(sets):
            raise UserError(
                "data_dir names one set twice, which would make two classes of each of its classes"
            )
        parts = [
            _open(root, file, is_bin, label_column, class_depth).marked()
            for root, (_, file) in zip(roots, sets, strict=True)
        ]
    except OSError as error:
        raise UserError(f"{error.filename or 'data_dir'}: {error.strerror}") from None
    _refuse_unused(parts, label_column, class_depth)
    dataset = join(parts)
    if len(dataset.class_ends) == 1:
        log.warning(
            "all images in %s are of one class; if a list labels them, give it as label_file", roots[0]
        )
    if num_classes is None:
        return dataset
    dataset = dataset.with_num_classes(num_classes)
    if num_classes > len(dataset.class_ends):
        log.warning(
            "num_classes is %s, but the data has images of %s classes; the others cost time and "
            "memory and are "
            "never a target. Leave num_classes out to take the data's",
            *(f"{count:,}" for count in (num_classes, len(dataset.class_ends))),
        )
    return dataset


def as_paths(paths: Paths | None) -> list[Path]:
    several = [paths] if isinstance(paths, str | os.PathLike) else paths or []
    return [Path(os.path.expanduser(path)) for path in several if path != ""]


def _find_list(root: Path, label_file: Path) -> Path:
    found = [path.absolute() for path in (root / label_file, label_file) if path.is_file()]
    if not found:
        raise UserError(f"label_file {label_file} does not exist, here or in {root}")
    if not found[0].samefile(found[-1]):
        raise UserError(f"label_file {label_file} could be {found[0]} or {found[1]}; give its full path")
    return found[0]


def _open(
    root: Path, label_file: Path | None, is_bin: bool, label_column: str | None, class_depth: int | None
) -> StoredDataset:
    if not root.exists():
        raise UserError(f"data_dir {root} does not exist")
    if root.is_file():
        if root.suffix.lower() in LIST_SUFFIXES:
            return open_label_list(root.parent, root, is_bin, label_column)
        if root.suffix.lower() == ".rec":
            return open_record_set(root)
        if root.name.lower().endswith((*TAR_SUFFIXES, ".parquet")):
            return _open_shards(root.parent, [root], label_column)
        raise UserError(f"data_dir {root} is not a folder, a label list, or a .rec, .tar or .parquet file")
    if label_file:
        return open_label_list(root, label_file, is_bin, label_column)
    if (root / MARKER).is_file():
        return open_rendered(root)
    records = sorted(path for path in root.glob("[!.]*.rec") if path.is_file())
    if root / "train.rec" in records:
        return open_record_set(root / "train.rec")
    if (root / "label.txt").is_file():
        return open_label_list(root, root / "label.txt", is_bin, label_column)
    if len(records) > 1:
        raise UserError(f"data_dir {root} has several .rec files and no train.rec; name the files themselves")
    if records:
        return open_record_set(records[0])
    tree = Tree(root)
    # One folder of pictures beside shards illustrates them. Class folders beside an archive were unpacked
    # from it.
    if tree.shards and len(tree.listings.keys() - {""}) < 2:
        return _open_shards(root, tree.shards, label_column)
    return open_folder_tree(tree, class_depth)


def _open_shards(root: Path, files: list[Path], label_column: str | None) -> StoredDataset:
    tables = [file for file in files if file.suffix.lower() == ".parquet"]
    if not tables:
        return open_tar_shards(root, files, label_column)
    if len(tables) < len(files):
        raise UserError(f"data_dir {root} has both tar and parquet files; keep them in separate folders")
    require_extra("parquet", "pyarrow")
    from plsc.data.parquet_shards import open_parquet

    return open_parquet(root, files, label_column)


def _refuse_unused(sets: list[StoredDataset], label_column: str | None, class_depth: int | None) -> None:
    if label_column and not any(isinstance(each.images, ListedImages | ShardImages) for each in sets):
        raise UserError("label_column is set, but the data is neither a label list nor shards")
    if class_depth and not any(type(each.images) is ImageFiles for each in sets):
        raise UserError("class_depth is set, but the data is not a folder per class")
