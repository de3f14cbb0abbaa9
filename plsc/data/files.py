"""Images that are files of their own, and the class-per-folder layout."""

import logging
import os
import re
import struct
import zlib
from array import array
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np

from plsc.data.dataset import StoredDataset
from plsc.data.decoding import IMAGE_SUFFIXES, MAX_IMAGE_BYTES, BrokenImage
from plsc.data.names import ClassNames, text_labels
from plsc.data.pickles import BadPickle, as_image_bytes, load_plain_data
from plsc.data.sources import ImageSource
from plsc.data.tar_shards import TAR_SUFFIXES
from plsc.errors import UserError

log = logging.getLogger(__name__)

_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
# Files that often lie beside images, and that nobody would take for one.
_NOTES = (
    ".txt",
    ".csv",
    ".tsv",
    ".lst",
    ".json",
    ".xml",
    ".md",
    ".db",
    ".ini",
    ".xmp",
    ".aae",
    "readme",
    "license",
)
_PLAIN_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")


class ImageFiles(ImageSource):
    """Path i is `text[bounds[i]:bounds[i + 1]]`, relative to `root`."""

    def __init__(self, root: Path, text: np.ndarray, bounds: np.ndarray) -> None:
        self._root = root.absolute()
        self._text = text
        self._bounds = bounds

    @staticmethod
    def of(paths: Iterable[str | os.PathLike[str]], root: Path = Path()) -> "ImageFiles":
        return ImageFiles(root, *pack_paths(map(os.fsencode, paths)))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def path(self, index: int) -> str:
        relative = self._text.data[self._bounds.item(index) : self._bounds.item(index + 1)]
        return os.path.join(self._root, os.fsdecode(bytes(relative)))

    def describe(self, index: int) -> str:
        path = self.path(index)
        return path if path.isprintable() else ascii(path)

    def listing(self, class_starts: np.ndarray) -> dict[str, np.ndarray]:
        text = self._text.tobytes()
        bounds = pairwise(self._bounds.data)
        names = np.fromiter(
            (zlib.crc32(text[start:end].rpartition(b"/")[2]) for start, end in bounds), np.uint32
        )
        sizes = np.zeros(len(class_starts), np.int64)
        for row, index in enumerate(class_starts.tolist()):
            with suppress(OSError):
                sizes[row] = os.stat(self.path(index)).st_size
        return {"file names": names, "sizes of first files": sizes}

    def read(self, index: int) -> bytes:
        try:
            # Without O_NONBLOCK a named pipe among the images would stop the reader for ever.
            descriptor = os.open(self.path(index), os.O_RDONLY | os.O_NONBLOCK)
            try:
                size = os.fstat(descriptor).st_size
                if size > MAX_IMAGE_BYTES:
                    raise BrokenImage(f"{size:,} bytes is above the limit of {MAX_IMAGE_BYTES >> 20} MiB")
                return os.read(descriptor, size)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise BrokenImage(error.strerror) from None


def pack_paths(paths: Iterable[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """The `text` and `bounds` of `ImageFiles`."""
    text, bounds = bytearray(), array("q", [0])
    for path in paths:
        text += path
        bounds.append(len(text))
    return np.frombuffer(text, np.uint8), np.array(bounds, np.min_scalar_type(len(text)))


def wrapped_value(content: bytes) -> bytes | None:
    """The value of an `is_bin` file (key length, key, value length, value), or None for any other file."""
    start = 8 + int.from_bytes(content[:4], "little")
    if start > len(content) or struct.unpack_from("<I", content, start - 4)[0] != len(content) - start:
        return None
    return content[start:]


def unwrap_image(content: bytes) -> bytes:
    value = wrapped_value(content)
    if value is None:
        raise BrokenImage("not in the is_bin layout, or cut short")
    try:
        return as_image_bytes(load_plain_data(value))
    except BadPickle as error:
        raise BrokenImage(str(error)) from None


def find_images(folder: str | os.PathLike[str]) -> list[Path]:
    """The image files at any depth under `folder`, sorted."""
    tree = Tree(Path(folder))
    tree.warn_of_others()
    return sorted(tree.root / relative / name for relative in tree.listings for name in tree.names(relative))


class Tree:
    """The files under `root`. Links are followed, unless they lead back up."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # One string a folder: millions of file names as separate objects would take gigabytes.
        self.listings: dict[str, str] = {}
        self.shards: list[Path] = []
        self._others: Counter[str] = Counter()
        self._walk(root, "", ())

    def names(self, folder: str) -> list[str]:
        """Of the images in `folder`, sorted."""
        return self.listings[folder].split("\0")

    def warn_of_others(self) -> None:
        if self._others:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in self._others.most_common(5))
            log.warning("%s: passed over files of kinds that are not read as images: %s", self.root, kinds)

    def _walk(self, folder: Path, relative: str, above: tuple[Path, ...]) -> None:
        real = folder.resolve()
        if any(ancestor.is_relative_to(real) for ancestor in above):
            return
        images, children = [], []
        try:
            with os.scandir(real) as entries:
                for entry in entries:
                    name = entry.name.lower()
                    if name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                        continue
                    if entry.is_dir():
                        children.append(entry.name)
                    elif name.endswith(IMAGE_SUFFIXES):
                        images.append(entry.name)
                    elif not name.endswith(_NOTES):
                        self._others[os.path.splitext(name)[1] or "without a suffix"] += 1
                        self.shards += [folder / entry.name] * name.endswith((*TAR_SUFFIXES, ".parquet"))
        except OSError as error:
            raise UserError(f"{folder}: {error.strerror}") from None
        if images:
            self.listings[relative] = "\0".join(sorted(images))
        for child in children:
            self._walk(folder / child, f"{relative}/{child}" if relative else child, (*above, real))


def open_folder_tree(tree: Tree, class_depth: int | None = None) -> StoredDataset:
    """Each folder that holds images is a class, or belongs to the one `class_depth` levels below the root."""
    root, folders = tree.root, sorted(filter(None, tree.listings))
    tree.warn_of_others()
    if not folders:
        found = "has images but no labels" if tree.listings else "has no images"
        raise UserError(
            f"{root} {found}: expected train.rec, label.txt, tar or parquet shards, or a folder of "
            "images per class"
        )
    if "" in tree.listings:
        log.warning("%s: passed over %d image(s) outside the class folders", root, len(tree.names("")))
    if class_depth is None:
        warn_if_nested(root, folders)
    classes = [class_of(folder, class_depth) for folder in folders]
    numeric = all(map(_PLAIN_NUMBER.fullmatch, classes))
    labels = np.array(list(map(int, classes)), np.int64) if numeric else text_labels(classes)
    folders = [folders[position] for position in np.argsort(labels, kind="stable")]
    ends = np.cumsum([len(tree.names(folder)) for folder in folders])
    paths = (f"{folder}/{name}" for folder in folders for name in tree.names(folder))
    # Two folders whose names differ only in how an accent is stored are one class.
    distinct, repeats = np.unique(labels, return_counts=True)
    names = ClassNames.of(root.name, distinct)
    return StoredDataset(ImageFiles.of(paths, root), names, ends[np.cumsum(repeats) - 1])


def class_of(folder: str, class_depth: int | None) -> str:
    return "/".join(folder.split("/")[:class_depth])


def warn_if_nested(root: Path, folders: list[str]) -> None:
    """PERSON/video1 and ALPHABET/letter1 look alike, and only the user knows which level is the class."""
    shared = os.path.commonpath(folders).count("/") + 1 if os.path.commonpath(folders) else 0
    for first, second in pairwise(folders):
        if (top := first.split("/")[: shared + 1]) == second.split("/")[: shared + 1]:
            log.warning(
                "%s: the sub-folders %r and %r are taken as two classes. Give --class_depth %d if %r is one "
                "class, or %d if that is right",
                *(
                    root,
                    first,
                    second,
                    shared + 1,
                    "/".join(top),
                    max(each.count("/") for each in folders) + 1,
                ),
            )
            return
