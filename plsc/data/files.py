"""Images that are files of their own, and the class-per-folder layout."""

import logging
import os
import re
import struct
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from plsc.data.dataset import StoredDataset
from plsc.data.decoding import IMAGE_SUFFIXES, MAX_IMAGE_BYTES, BrokenImage
from plsc.data.names import ClassNames, text_labels
from plsc.data.pickles import BadPickle, as_image_bytes, load_plain_data
from plsc.data.sources import ImageSource
from plsc.errors import UserError

log = logging.getLogger(__name__)

_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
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
    root = Path(folder)
    return sorted(root / relative / name for relative, names in _walk(root) for name in names)


def open_folder_tree(root: Path) -> StoredDataset:
    """Each folder that holds images is a class, named by its path from `root`."""
    # One string a folder: millions of file names as separate objects would take gigabytes.
    listings = {relative: "\0".join(names) for relative, names in _walk(root) if names}
    loose = listings.pop("", None)
    if not listings:
        found = "has images but no labels" if loose else "has no images"
        raise UserError(f"{root} {found}: expected train.rec, label.txt, or a folder of images per class")
    if loose:
        log.warning("%s: passed over %d image(s) outside the class folders", root, loose.count("\0") + 1)
    folders = list(listings)
    numeric = all(map(_PLAIN_NUMBER.fullmatch, folders))
    labels = np.array(list(map(int, folders)), np.int64) if numeric else text_labels(folders)
    order = np.argsort(labels, kind="stable")
    folders = [folders[position] for position in order]
    ends = np.cumsum([listings[folder].count("\0") + 1 for folder in folders])
    paths = (f"{folder}/{name}" for folder in folders for name in listings[folder].split("\0"))
    # Two folders whose names differ only in how an accent is stored are one class.
    distinct, repeats = np.unique(labels, return_counts=True)
    names = ClassNames.of(root.name, distinct)
    return StoredDataset(ImageFiles.of(paths, root), names, ends[np.cumsum(repeats) - 1])


def _walk(folder: Path, relative: str = "", above: tuple[Path, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """Every folder with its sorted image names. Links are followed, unless they lead back up."""
    real = folder.resolve()
    if any(ancestor.is_relative_to(real) for ancestor in above):
        return
    images, children = [], []
    try:
        with os.scandir(real) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                    continue
                if entry.is_dir():
                    children.append(entry.name)
                elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                    images.append(entry.name)
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}") from None
    yield relative, sorted(images)
    for child in children:
        yield from _walk(folder / child, f"{relative}/{child}" if relative else child, (*above, real))
