"""Numbered images, wherever they are kept."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from plsc.data.decoding import BrokenImage, decode_image
from plsc.options.values import Size, sides


class ImageSource(ABC):
    """Images by index. A source is pickled for the workers, so it keeps its index in arrays."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> bytes:
        """The encoded image. Raises `BrokenImage` with the cause alone; `describe` gives the place."""

    @abstractmethod
    def describe(self, index: int) -> str:
        """Where a person finds this image."""

    def listing(self, class_starts: np.ndarray) -> dict[str, np.ndarray]:
        """What tells the images apart without reading them, such as their sizes, by what it is."""
        return {}

    def read_checked(self, index: int) -> tuple[bytes, tuple[int, ...]]:
        """The encoded image and its decoded shape, or a `BrokenImage` that names it."""
        try:
            encoded = self.read(index)
            return encoded, decode_image(encoded).shape
        except BrokenImage as error:
            raise BrokenImage(f"{self.describe(index)}: {error}") from None

    def fill(self, indices: np.ndarray, out: np.ndarray) -> dict[int, str]:
        """Decode images into the rows of `out`, and return a message for each row that failed."""
        failures = {}
        for row, index in enumerate(indices.tolist()):
            try:
                out[row] = decode_image(self.read(index), (out.shape[1], out.shape[2]))
            except BrokenImage as error:
                failures[row] = f"{self.describe(index)}: {error}"
        return failures

    def load(self, indices: Sequence[int] | np.ndarray, image_size: Size) -> np.ndarray:
        """RGB uint8 `[len(indices), height, width, 3]`; a broken image is an error."""
        out = np.empty((len(indices), *sides(image_size), 3), np.uint8)
        for message in self.fill(np.asarray(indices, np.int64), out).values():
            raise BrokenImage(message)
        return out


class JoinedImages(ImageSource):
    """Several sources, one after another."""

    def __init__(self, sources: Sequence[ImageSource]) -> None:
        self._sources = sources
        self._starts = [0, *accumulate(map(len, sources))]

    def __len__(self) -> int:
        return self._starts[-1]

    def listing(self, class_starts: np.ndarray) -> dict[str, np.ndarray]:
        return {
            f"{kind} of set {number}": values
            for number, (source, start) in enumerate(zip(self._sources, self._starts, strict=False))
            for kind, values in source.listing(
                class_starts[(class_starts >= start) & (class_starts < start + len(source))] - start
            ).items()
        }

    def read(self, index: int) -> bytes:
        part = bisect_right(self._starts, index) - 1
        return self._sources[part].read(index - self._starts[part])

    def describe(self, index: int) -> str:
        part = bisect_right(self._starts, index) - 1
        return self._sources[part].describe(index - self._starts[part])


class WrappedImages(ImageSource):
    """The base of sources that decode another's files in their own way."""

    def __init__(self, inner: ImageSource) -> None:
        self._inner = inner

    def __len__(self) -> int:
        return len(self._inner)

    def describe(self, index: int) -> str:
        return self._inner.describe(index)

    def read(self, index: int) -> bytes:
        return self._inner.read(index)
