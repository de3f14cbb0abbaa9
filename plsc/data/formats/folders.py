"""A folder of images for each class."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from plsc.data import splits
from plsc.data.choosing import index_of
from plsc.data.dataset import StoredDataset
from plsc.data.formats.text_table import LIST_SUFFIXES
from plsc.data.hints import NO_COLUMN, Ambiguous, Hints
from plsc.data.images.decoding import IMAGE_SUFFIXES
from plsc.data.images.sources import ImageFiles
from plsc.data.left_out import report_left_out
from plsc.data.rows import Column, Row, Rows
from plsc.errors import UserError

ANY_DEPTH = 1000
_FEW_FOLDERS = 8
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
# Files that often lie beside images, and that nobody would take for one.
_NOTES = (".json", ".xml", ".md", ".db", ".ini", ".xmp", ".aae", "readme", "license")


class Tree:
    """The files under `root`. Links are followed, unless they lead back up."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # One string a folder: millions of file names as separate objects would take gigabytes.
        self.listings: dict[str, str] = {}
        self.lists: list[Path] = []
        self._others: list[str] = []
        self._walk(root, "", ())

    def names(self, folder: str) -> list[str]:
        """The sorted names of the images in `folder`."""
        return self.listings[folder].split("\0")

    def paths(self) -> Iterator[str]:
        """The paths of all images, relative to the root."""
        for folder in sorted(self.listings):
            for name in self.names(folder):
                yield f"{folder}/{name}" if folder else name

    def files(self, suffixes: tuple[str, ...]) -> list[Path]:
        return sorted(Path(path) for path in self._others if path.lower().endswith(suffixes))

    def left_out(self) -> list[str]:
        kinds = Counter(os.path.splitext(path)[1].lower() or "suffix-less" for path in self._others)
        return [f"{count:,} {kind} file(s) that are not images" for kind, count in kinds.most_common(5)]

    def _walk(self, folder: Path, relative: str, above: tuple[Path, ...]) -> None:
        real = folder.resolve()
        images = []
        lists = []
        children = []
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
                elif entry.name.lower().endswith((*LIST_SUFFIXES, ".jsonl")):
                    lists.append(entry.name)
                elif not entry.name.lower().endswith(_NOTES):
                    self._others.append(entry.path)
        if images:
            self.listings[relative] = "\0".join(sorted(images))
        if len(lists) < max(len(images), 2) or not images:  # Otherwise each image has a caption.
            self.lists += [folder / name for name in sorted(lists)]
        for child in children:
            self._walk(folder / child, f"{relative}/{child}" if relative else child, (*above, real))


def find_images(folder: str | os.PathLike[str]) -> list[Path]:
    """The image files at any depth under `folder`, sorted."""
    tree = Tree(Path(folder))
    report_left_out(tree.root, tree.left_out())
    return sorted(tree.root / path for path in tree.paths())


def open_folder_tree(tree: Tree, hints: Hints) -> StoredDataset:
    if not tree.listings:
        raise UserError(
            f"{tree.root} has no images: expected train.rec, label.txt, shards, or a folder for each class"
        )
    rows = Rows(tree.root)
    rows.left_out += tree.left_out()
    for path in tree.paths():
        rows.add(Row(path, ""))
    label_by_folders(rows, hints)
    return files_of(rows, tree.root, hints)


def files_of(rows: Rows, root: Path, hints: Hints) -> StoredDataset:
    index = index_of(rows, hints)
    return StoredDataset.of_index(ImageFiles(root, index["text"], index["bounds"]), root.name, index)


def label_by_folders(rows: Rows, hints: Hints) -> None:
    """Each image's folder gives its class, and its split unless a column does."""
    folders = Column(os.path.dirname(os.path.normpath(path)) for path in rows.paths())
    parts = {folder: folder.split("/") if folder else [] for folder in folders.texts}
    split_of = dict.fromkeys(parts, "")
    if not (hints.split_column == NO_COLUMN or any(rows.splits.texts)):
        split_of = _splits_of(rows.source, parts, hints)
        rows.splits = folders.renamed(split_of)
    # The classes of the splits that are not read need not make sense.
    chosen = splits.chosen(rows.source, set(split_of.values()), hints) if any(split_of.values()) else {""}
    inner = {
        folder: "/".join(_without_splits(parts[folder], split))
        for folder, split in split_of.items()
        if split in chosen
    }
    nested = [folder for folder, path in inner.items() if path]
    names = classes_of(rows.source, [inner[each] for each in nested], hints.class_depth)
    classes = dict(zip(nested, names, strict=True))
    rows.labels = folders.renamed({folder: classes.get(folder, "") for folder in parts})
    rows.are_names = True
    rows.are_folders = True


def classes_of(root: Path, folders: Sequence[str], class_depth: int | None) -> list[str]:
    """PERSON/video1 and ALPHABET/letter1 look alike, and only the user knows which level is the class."""
    parts = [folder.split("/") for folder in folders]
    if class_depth is None:
        _refuse_nested(root, folders, parts)
    return ["/".join(own[:class_depth]) for own in parts]


def _refuse_nested(root: Path, folders: Sequence[str], parts: list[list[str]]) -> None:
    shared = len(Path(os.path.commonpath(folders or [""])).parts)
    seen: dict[tuple[str, ...], str] = {}
    for folder, own in zip(folders, parts, strict=True):
        other = seen.setdefault(tuple(own[: shared + 1]), folder)
        if other != folder or (len(own) == shared and len(set(folders)) > 1):
            level = min(shared + 1, len(own))
            deepest = max(map(len, parts))
            raise Ambiguous(
                f"{root} has nested folders, such as {max(other, folder)!r}. Give --class_depth {level} "
                f"if {'/'.join(own[:level])!r} is one class, or {deepest} if each innermost folder is"
            )


def _without_splits(parts: list[str], split: str) -> list[str]:
    if not split:
        return parts
    names = splits.WORDS if split in splits.ROLES else (split,)
    return [part for part in parts if part.lower() not in names]


def _splits_of(source: Path, parts: dict[str, list[str]], hints: Hints) -> dict[str, str]:
    """A split is a folder whose whole name is a split's word, or one that `--split` names."""
    found = {folder: splits.split_named(own) for folder, own in parts.items()}
    if any(found.values()) and all(split for folder, split in found.items() if folder):
        return found | {folder: splits.OUTSIDE for folder in found if not folder}
    if hints.split:
        return _splits_named(parts, hints)
    # With either flag, only a folder above the classes can be a split.
    are_classes = hints.layout == "folders" or hints.class_depth is not None
    above = {folder: own[: (hints.class_depth or len(own)) - 1] for folder, own in parts.items()}
    if suspects := _like_splits(above if are_classes else parts):
        are_above = are_classes or any(suspects.intersection(own) for own in above.values())
        otherwise = f"--split_column {NO_COLUMN}" if are_above else "--layout folders"
        hints.ask(
            f"{source} has folders that are named like splits: {splits.shown(suspects)}. Give "
            f"{hints.split_flag} with the one to read, or {otherwise} if they are not splits"
        )
    return {folder: splits.split_named(own) for folder, own in above.items()}


def _splits_named(parts: dict[str, list[str]], hints: Hints) -> dict[str, str]:
    """The folders at the level where `--split` names one."""
    wanted = {name.lower() for name in hints.split}
    levels = (at for own in parts.values() for at, name in enumerate(own) if name.lower() in wanted)
    level = min(levels, default=None)
    if level is None:
        return {folder: splits.split_named(own) for folder, own in parts.items()}
    return {folder: "".join(own[level : level + 1]).lower() for folder, own in parts.items()}


def _like_splits(parts: dict[str, list[str]]) -> set[str]:
    """The names at a level where one is a split's word, or where there are few and one holds such a word."""
    for level in range(max(map(len, parts.values()))):
        names = {own[level] for own in parts.values() if level < len(own)}
        if len(names) > _FEW_FOLDERS:
            like = {name for name in names if name.lower() in splits.WORDS}
        else:
            like = {name for name in names if splits.words_in(name)}
        if like and len(names) > 1:
            return like
    return set()
