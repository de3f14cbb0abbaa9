"""Which reader a file or a folder is for. Where that is open, the user is asked."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from plsc.data import layouts, splits
from plsc.data.dataset import StoredDataset
from plsc.data.formats.folders import Tree, open_folder_tree
from plsc.data.formats.label_list import open_label_lists
from plsc.data.formats.pair_files import is_pair_list
from plsc.data.formats.record_set import open_record_set
from plsc.data.formats.rendered import MARKER, open_rendered
from plsc.data.formats.shards import file_splits
from plsc.data.formats.tar import TAR_SUFFIXES, open_tar_shards
from plsc.data.formats.text_table import LIST_SUFFIXES
from plsc.data.hints import PATH_COLUMN, Hints
from plsc.data.layouts import imagefolder
from plsc.data.layouts.calfw import is_calfw
from plsc.data.layouts.market import TRAINING_FOLDER
from plsc.data.stray_lists import ask_about_lists
from plsc.errors import UserError
from plsc.importing import require_extra

SET_SUFFIXES = (".rec", *LIST_SUFFIXES, *TAR_SUFFIXES, ".parquet", MARKER)
_USUAL_LIST = "label.txt"
_MOST_FOLDERS = 200
_HUB_SHARD = re.compile(r".+-\d{5}-of-\d{5}(-[0-9a-f]+)?\.parquet")


def read_set(place: Path, lists: list[Path], roots: Sequence[Path], hints: Hints) -> StoredDataset:
    if not place.exists():
        raise UserError(f"data_dir {place} does not exist")
    if place.is_file() and place.name.lower().endswith((*LIST_SUFFIXES, ".mat")):
        lists = [place]
        place = place.parent
    if place.is_file():
        return _read_file(place, hints)
    if public := public_set(place, lists, hints):
        return public.dataset(hints)
    if hints.layout in layouts.WITH_CAMERA_NAMES and not hints.is_in_training:
        hints = replace(hints, camera_column=hints.camera_column or PATH_COLUMN)
    if lists:
        return _read_lists(place, lists, roots, hints)
    is_declared = hints.layout in ("folders", "shards") and not hints.is_in_training
    if not is_declared and (dataset := _read_usual_file(place, hints)):
        return dataset
    if not hints.asks and not hints.literal_labels and (place / TRAINING_FOLDER).is_dir():
        return read_set(place / TRAINING_FOLDER, [], (), hints)
    return _read_tree(Tree(place), hints)


def public_set(root: Path, lists: list[Path], hints: Hints) -> layouts.PublicSet | None:
    """A user's own label.txt or RecordIO comes before a signature."""
    is_prepared = any((root / name).is_file() for name in (_USUAL_LIST, "train.rec"))
    return None if is_prepared and not lists and not hints.layout else layouts.find(root, lists, hints)


def _read_file(file: Path, hints: Hints) -> StoredDataset:
    name = file.name.lower()
    if name.endswith(TAR_SUFFIXES):
        return open_tar_shards(file.parent, [file], hints)
    if name.endswith(".parquet"):
        return _open_parquet(file.parent, [file], hints)
    if not name.endswith((".rec", MARKER)):
        raise UserError(f"data_dir {file} is not a folder, a label list, or a .rec, .tar or .parquet file")
    splits.chosen(file, [""], hints)  # This refuses any split that the user asks for.
    return open_record_set(file) if name.endswith(".rec") else open_rendered(file.parent)


def _read_lists(root: Path, lists: list[Path], roots: Sequence[Path], hints: Hints) -> StoredDataset:
    if not hints.asks:
        return open_label_lists(root, _roots_that_were_searched(root), lists, hints)
    for file in lists:
        if is_pair_list(file) or is_calfw(file, hints):
            raise UserError(f"{file} is a list of pairs, which has no classes; it is for val_targets")
    return open_label_lists(root, roots or [root], lists, hints)


def _roots_that_were_searched(root: Path) -> list[Path]:
    """The folders in which earlier releases looked for a list's images."""
    return [
        place
        for folder in (root, root.parent)
        for place in (folder, *sorted(islice(folder.glob("[!.]*/"), _MOST_FOLDERS)))
    ]


def _read_usual_file(root: Path, hints: Hints) -> StoredDataset | None:
    if (root / MARKER).is_file():
        return _read_file(root / MARKER, hints)
    records = sorted(path for path in root.glob("[!.]*.rec") if path.is_file())
    if (root / _USUAL_LIST).is_file() and root / "train.rec" not in records:
        return _read_lists(root, [root / _USUAL_LIST], (), hints)
    if not records and hints.asks and (listed := imagefolder.own_list(root)):
        return _read_lists(root, [listed], (), hints)
    if len(records) < 2:
        return _read_file(records[0], hints) if records else None
    split_of = file_splits(root, records, hints)
    found = set(split_of.values())
    kept = splits.chosen(root, found, hints, found if root / "train.rec" in records else ())
    files = [file for file in records if split_of[file] in kept]
    if root / "train.rec" in files and not hints.split:
        files = [root / "train.rec"]
    if len(files) > 1:
        raise UserError(f"data_dir {root} has several .rec files and no train.rec; name the files themselves")
    dataset = open_record_set(files[0])
    dataset.left_out += [file.name for file in records if file != files[0]]
    return dataset


def _read_tree(tree: Tree, hints: Hints) -> StoredDataset:
    root = tree.root
    tars = tree.files(TAR_SUFFIXES)
    tables = tree.files((".parquet",))
    folders = sorted(tree.listings.keys() - {""})
    # img2dataset writes a table of notes beside each tar file or folder of images.
    is_of_img2dataset = any(table.with_name(f"{table.stem}_stats.json").exists() for table in tables)
    is_of_the_hub = bool(tables) and all(_HUB_SHARD.fullmatch(table.name) for table in tables)
    if not tars + tables or (hints.layout == "folders" and (folders or not hints.is_in_training)):
        if hints.layout == "shards" and not hints.is_in_training:
            raise UserError(f"layout is shards, but {root} has no tar or parquet files")
        if hints.layout != "folders" and hints.asks:
            ask_about_lists(tree, hints)
        return open_folder_tree(tree, hints)
    if folders and not (is_of_img2dataset or is_of_the_hub) and hints.layout != "shards":
        hints.ask(
            f"{root} has folders of images, such as {folders[0]!r}, and {(tars + tables)[0].name}. Give "
            "--layout folders or --layout shards"
        )
    if tars and any(table.with_suffix(".tar") not in tars for table in tables):
        raise UserError(f"data_dir {root} has both tar and parquet files; keep them in separate folders")
    return open_tar_shards(root, tars, hints) if tars else _open_parquet(root, tables, hints)


def _open_parquet(root: Path, files: list[Path], hints: Hints) -> StoredDataset:
    require_extra("parquet", "pyarrow")
    from plsc.data.formats.parquet import open_parquet

    return open_parquet(root, files, hints)
