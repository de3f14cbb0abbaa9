"""A folder of images for each class."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from plsc.data.dataset import Hints, StoredDataset, group_by_class
from plsc.data.formats.text_table import LIST_SUFFIXES
from plsc.data.images.decoding import IMAGE_SUFFIXES
from plsc.data.images.sources import ImageFiles
from plsc.data.labels import named_labels
from plsc.data.names import ClassNames
from plsc.data.splits import kept_splits, split_named
from plsc.errors import UserError

log = logging.getLogger(__name__)

_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
# Files that often lie beside images, and that nobody would take for one.
_NOTES = (*LIST_SUFFIXES, ".json", ".xml", ".md", ".db", ".ini", ".xmp", ".aae", "readme", "license")


class Tree:
    """The files under `root`. Links are followed, unless they lead back up."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # One string a folder: millions of file names as separate objects would take gigabytes.
        self.listings: dict[str, str] = {}
        self._others: list[str] = []
        self._walk(root, "", ())

    def names(self, folder: str) -> list[str]:
        """Of the images in `folder`, sorted."""
        return self.listings[folder].split("\0")

    def files(self, suffixes: tuple[str, ...]) -> list[Path]:
        return sorted(Path(path) for path in self._others if path.lower().endswith(suffixes))

    def left_out(self) -> list[str]:
        kinds = Counter(os.path.splitext(path)[1].lower() or "suffix-less" for path in self._others)
        return [f"{count:,} {kind} file(s) that are not images" for kind, count in kinds.most_common(5)]

    def _walk(self, folder: Path, relative: str, above: tuple[Path, ...]) -> None:
        real, images, children = folder.resolve(), [], []
        if any(ancestor.is_relative_to(real) for ancestor in above):
            return
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                    continue
                if entry.is_dir():
                    children.append(entry.name)
                elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                    images.append(entry.name)
                elif not entry.name.lower().endswith(_NOTES):
                    self._others.append(entry.path)
        if images:
            self.listings[relative] = "\0".join(sorted(images))
        for child in children:
            self._walk(folder / child, f"{relative}/{child}" if relative else child, (*above, real))


def find_images(folder: str | os.PathLike[str]) -> list[Path]:
    """The image files at any depth under `folder`, sorted."""
    tree = Tree(Path(folder))
    if left_out := tree.left_out():
        log.warning("%s: left out %s", folder, "; ".join(left_out))
    return sorted(tree.root / relative / name for relative in tree.listings for name in tree.names(relative))


def open_folder_tree(tree: Tree, hints: Hints) -> StoredDataset:
    root, left_out, paths = tree.root, tree.left_out(), {each: each for each in sorted(tree.listings) if each}
    if not hints.earlier_rules:
        paths, other_splits = _training_split(tree, list(paths), hints.class_depth)
        left_out += other_splits
    if not any(paths.values()):
        found = "has images but no labels" if tree.listings else "has no images"
        raise UserError(f"{root} {found}: expected train.rec, label.txt, shards, or a folder for each class")
    if loose := [folder for folder in tree.listings if not paths.get(folder, folder)]:
        count = sum(len(tree.names(each)) for each in loose)
        left_out.append(f"{count:,} image(s) outside the class folders")
    folders = [folder for folder, path in paths.items() if path]
    depth = hints.class_depth or (1000 if hints.earlier_rules else None)
    classes = classes_of(root, [paths[each] for each in folders], depth)
    order, labels, ends = group_by_class(named_labels(classes))
    folders = [folders[position] for position in order]
    images = ImageFiles.of((f"{folder}/{name}" for folder in folders for name in tree.names(folder)), root)
    class_ends = np.cumsum([len(tree.names(folder)) for folder in folders])[ends - 1]
    return StoredDataset(images, ClassNames.of(root.name, labels), class_ends, left_out=left_out)


def classes_of(root: Path, folders: Sequence[str], class_depth: int | None) -> list[str]:
    """PERSON/video1 and ALPHABET/letter1 look alike, and only the user knows which level is the class."""
    parts = [folder.split("/") for folder in folders]
    shared, seen = len(Path(os.path.commonpath(folders or [""])).parts), dict[tuple[str, ...], str]()
    for folder, own in zip(folders, parts, strict=True) if class_depth is None else ():
        other = seen.setdefault(tuple(own[: shared + 1]), folder)
        if other != folder or (len(own) == shared and len(set(folders)) > 1):
            level, deepest = min(shared + 1, len(own)), max(map(len, parts))
            raise UserError(
                f"{root} has nested folders, such as {max(other, folder)!r}. Give --class_depth {level} "
                f"if {'/'.join(own[:level])!r} is one class, or {deepest} if each innermost folder is"
            )
    return ["/".join(own[:class_depth]) for own in parts]


def _training_split(tree: Tree, folders: list[str], depth: int | None) -> tuple[dict[str, str], list[str]]:
    """The folders to read, each with its path less the split's name, and what is left out."""
    splits = {folder: split_named(folder.split("/")) for folder in folders}
    if None in splits.values() and any(splits.values()):
        if depth is None:
            raise UserError(
                f"{tree.root}: {next(filter(splits.get, folders))!r} is named like a split, and other folders"
                " are not. Give the training folder by itself, or --class_depth if that is a class's name"
            )
        splits = {folder: split_named(folder.split("/")[: depth - 1]) for folder in folders}
    sizes: Counter[str | None] = Counter()
    for folder, split in splits.items():
        sizes[split] += len(tree.names(folder))
    kept, left_out = kept_splits(tree.root, sizes, "image(s)") if sizes else (set(), [])
    return {
        folder: "/".join(part for part in folder.split("/") if part.lower() != split)
        for folder, split in splits.items()
        if split in kept
    }, left_out
