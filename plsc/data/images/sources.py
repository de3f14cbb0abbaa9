"""Numbered images, wherever they are kept."""

import os
import zlib
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from plsc.data.images.decoding import MAX_IMAGE_BYTES, BrokenImage, decode_image, fit, preprocess
from plsc.preprocessing import ArrayKind, Resizing
from plsc.settings.values import Size, sides


class ImageSource(ABC):
    """Images by index. A source is pickled for the workers, so it keeps its index in arrays."""

    array: ArrayKind | None = None  # If it is set, the "pixels" are such arrays, and are fed as they are.
    may_change = False  # from one reading to the next
    are_files = False  # If so, each image has a `path`.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> bytes:
        """The encoded image. Raises `BrokenImage` with the cause alone; `describe` gives the place."""

    @abstractmethod
    def describe(self, index: int) -> str:
        """Where a person finds this image."""

    def path(self, index: int) -> str:
        raise NotImplementedError

    def pixels(self, index: int, size: tuple[int, int]) -> np.ndarray:
        """RGB uint8 of any size. A source that makes its pixels may make them for this `size`."""
        return decode_image(self.read(index))

    def listing(self, class_starts: np.ndarray) -> dict[str, np.ndarray]:
        """Named arrays that tell the images apart without reading them, such as their sizes."""
        return {}

    def read_checked(self, index: int) -> tuple[bytes, tuple[int, ...]]:
        """The encoded image and its decoded shape, or a `BrokenImage` that names it."""
        try:
            encoded = self.read(index)
            return encoded, decode_image(encoded).shape
        except BrokenImage as error:
            raise BrokenImage(f"{self.describe(index)}: {error}") from None

    def fill(self, indices: np.ndarray, out: np.ndarray, resizing: Resizing = Resizing()) -> dict[int, str]:
        """Decode images into the rows of `out`, and return a message for each row that failed."""
        if self.array:
            out[...] = [self.pixels(index, (0, 0)) for index in indices.tolist()]
            return {}
        failures = {}
        size = (out.shape[1], out.shape[2])
        for row, index in enumerate(indices.tolist()):
            try:
                out[row] = fit(self.pixels(index, size), size, resizing)
            except BrokenImage as error:
                failures[row] = f"{self.describe(index)}: {error}"
        return failures

    def load(self, indices: Iterable[int], image_size: Size, resizing: Resizing = Resizing()) -> np.ndarray:
        """RGB uint8 `[len(indices), height, width, 3]`; a broken image is an error."""
        wanted = np.fromiter(indices, np.int64)
        out = self.blank(len(wanted), image_size)
        failures = self.fill(wanted, out, resizing)
        if failures:
            raise BrokenImage(next(iter(failures.values())))
        return out

    def blank(self, count: int, image_size: Size) -> np.ndarray:
        """An `out` for `fill`."""
        if self.array:
            return np.zeros((count, *self.array.shape), self.array.dtype)
        return np.zeros((count, *sides(image_size), 3), np.uint8)

    def as_input(self, filled: np.ndarray) -> np.ndarray:
        """What an embedder takes."""
        return filled if self.array else preprocess(filled)

    def readable(self, indices: np.ndarray, size: Size, resizing: Resizing) -> tuple[np.ndarray, np.ndarray]:
        """Those of `indices` that are not broken, and an embedder's input for them."""
        filled = self.blank(len(indices), size)
        broken = list(self.fill(indices, filled, resizing))
        return np.delete(indices, broken), self.as_input(np.delete(filled, broken, axis=0))


class ImageFiles(ImageSource):
    """Path i is `text[bounds[i]:bounds[i + 1]]`, relative to `root`."""

    are_files = True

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
        sizes = np.zeros(len(class_starts), np.int64)
        names = (text[start:end].rpartition(b"/")[2] for start, end in pairwise(self._bounds.data))
        for row, index in enumerate(class_starts.tolist()):
            with suppress(OSError):
                sizes[row] = os.stat(self.path(index)).st_size
        return {"file names": np.fromiter(map(zlib.crc32, names), np.uint32), "sizes of first files": sizes}

    def read(self, index: int) -> bytes:
        return read_file(self.path(index))


def read_file(path: str | Path, start: int = 0, size: int | None = None) -> bytes:
    """An image that is this file, or a part of it."""
    try:
        # Without O_NONBLOCK a named pipe among the images would stop the reader for ever.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            size = os.fstat(descriptor).st_size if size is None else size
            if size > MAX_IMAGE_BYTES:
                raise BrokenImage(f"{size:,} bytes is above the limit of {MAX_IMAGE_BYTES >> 20} MiB")
            return os.pread(descriptor, size, start) if size else b""
        finally:
            os.close(descriptor)
    except OSError as error:
        raise BrokenImage(error.strerror) from None


def pack_paths(paths: Iterable[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """The `text` and `bounds` of `ImageFiles`."""
    text = bytearray()
    bounds = array("q", [0])
    for path in paths:
        text += path
        bounds.append(len(text))
    return np.frombuffer(text, np.uint8), np.array(bounds, np.min_scalar_type(len(text)))


class JoinedImages(ImageSource):
    """Several sources, one after another."""

    def __init__(self, sources: Sequence[ImageSource]) -> None:
        self._sources = sources
        self._starts = [0, *accumulate(map(len, sources))]
        self.are_files = all(source.are_files for source in sources)

    def __len__(self) -> int:
        return self._starts[-1]

    def listing(self, class_starts: np.ndarray) -> dict[str, np.ndarray]:
        listed = {}
        for number, (source, start) in enumerate(zip(self._sources, self._starts, strict=False)):
            is_inside = (class_starts >= start) & (class_starts < start + len(source))
            for kind, values in source.listing(class_starts[is_inside] - start).items():
                listed[f"{kind} of set {number}"] = values
        return listed

    def _place(self, index: int) -> tuple[ImageSource, int]:
        part = bisect_right(self._starts, index) - 1
        return self._sources[part], index - self._starts[part]

    def read(self, index: int) -> bytes:
        source, index = self._place(index)
        return source.read(index)

    def describe(self, index: int) -> str:
        source, index = self._place(index)
        return source.describe(index)

    def path(self, index: int) -> str:
        source, index = self._place(index)
        return source.path(index)


class SelectedImages(ImageSource):
    """Some of another source's images, in the order of `indices`."""

    def __init__(self, source: ImageSource, indices: np.ndarray) -> None:
        self._source = source
        self._indices = indices.astype(np.min_scalar_type(len(source)))
        self.array = source.array
        self.may_change = source.may_change
        self.are_files = source.are_files

    def __len__(self) -> int:
        return len(self._indices)

    def read(self, index: int) -> bytes:
        return self._source.read(self._indices.item(index))

    def pixels(self, index: int, size: tuple[int, int]) -> np.ndarray:
        return self._source.pixels(self._indices.item(index), size)

    def describe(self, index: int) -> str:
        return self._source.describe(self._indices.item(index))

    def listing(self, class_starts: np.ndarray) -> dict[str, np.ndarray]:
        return self._source.listing(self._indices[class_starts].astype(np.int64))

    def path(self, index: int) -> str:
        return self._source.path(self._indices.item(index))
