"""A list of images beside class folders may give them other classes, or divide them into splits."""

import os
import re
import shlex
from contextlib import suppress
from itertools import islice
from pathlib import Path

from plsc.data import splits
from plsc.data.formats.folders import Tree
from plsc.data.formats.pair_files import is_pair_list
from plsc.data.hints import Hints, Use
from plsc.data.images.decoding import IMAGE_SUFFIXES
from plsc.data.layouts.calfw import is_calfw
from plsc.data.layouts.lfw import is_lfw
from plsc.errors import UserError

_MOST_FOLDERS = 8  # Lists in more folders than this are notes on each class, such as its boxes.
_MOST_LISTS = 50
_KNOWN_IMAGES = 200_000
_READ_BYTES = 1 << 16
_LANDMARK_NUMBERS = 10
_CELL = re.compile(r"[^\s,;\"]+")


def ask_about_lists(tree: Tree, hints: Hints) -> None:
    are_notes = len({file.parent for file in tree.lists}) > _MOST_FOLDERS
    files = [file for file in tree.lists if file.parent == tree.root or not are_notes]
    if not files:
        return
    # A list may name an image by its file's name, with or without the ending.
    images = {os.path.basename(path): path for path in islice(tree.paths(), _KNOWN_IMAGES)}
    images |= {os.path.splitext(name)[0]: path for name, path in images.items()}
    is_scored = hints.use is Use.VALIDATION
    # The lists whose names suit the use come first.
    files.sort(key=lambda file: _is_named_for_training(file) == is_scored)
    for file in files[:_MOST_LISTS]:
        roots = _roots_of(file, tree, images)
        if roots and not _has_pairs(file):
            hints.ask(
                f"{file} lists images of {tree.root}. To follow it, {_advice(file, roots, hints)}. If the "
                "folders are the classes, give --layout folders"
            )


def _is_named_for_training(file: Path) -> bool:
    return any(word in splits.TRAINING for word in splits.words_in(file.stem))


def _roots_of(file: Path, tree: Tree, images: dict[str, str]) -> set[Path]:
    """Where its paths seem to start, if most of its lines name an image. It need not be UTF-8."""
    with open(file, "rb") as stream:
        text = stream.read(_READ_BYTES).replace(b"\0", b"").decode(errors="replace")
    lines = text.replace("\\", "/").splitlines()
    rows = [cells for cells in map(_CELL.findall, lines) if cells]
    named = [next((cell for cell in cells if _is_an_image(cell, images)), None) for cells in rows]
    found = list(filter(None, named))
    if 2 * len(found) <= len(rows):
        return set()
    middle_row = rows[len(rows) // 2]
    numbers = sum(cell.lstrip("-").replace(".", "", 1).isdecimal() for cell in middle_row)
    if numbers >= _LANDMARK_NUMBERS:
        return set()
    paths = ((images.get(os.path.basename(cell), ""), len(Path(cell).parts)) for cell in found)
    return {tree.root.joinpath(*path.split("/")[:-length]) for path, length in paths if path} or {tree.root}


def _is_an_image(cell: str, images: dict[str, str]) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES) or os.path.basename(cell) in images


def _has_pairs(file: Path) -> bool:
    with suppress(UserError):
        return is_pair_list(file) or is_lfw(file) or is_calfw(file, Hints(asks=False))
    return False


def _advice(file: Path, roots: set[Path], hints: Hints) -> str:
    if file.suffix.lower() == ".jsonl":
        return "save it as a CSV file"
    if len(roots) > 1:
        return "write each image's whole path in it"
    listed = shlex.quote(str(file))
    folder = shlex.quote(str(*roots))
    if hints.use is Use.VALIDATION:
        flag = "--val_dir" if hints.is_in_training else "--data_dir"
        return f"give --val_targets {listed} {flag} {folder}"
    role = "gallery" if hints.use is Use.GALLERY else "dataset"
    return f"give {folder} as the {role}, with --label_file {listed}"
