"""Which image stands at each position of an epoch."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from plsc.data import hashing
from plsc.errors import UserError


class Order(Protocol):
    def indices(self, key: np.uint64, positions: np.ndarray, size: int) -> np.ndarray:
        """`key` stands for the seed and the epoch, and `size` is the number of images."""

    def aligned(self, position: int) -> int:
        """The position from which to resume a run that had batches of another size up to `position`."""


@dataclass(frozen=True)
class Visits:
    """The order of an epoch: shuffled runs of `length` neighbouring images, which are mostly of one class.

    `width` runs are under way at once, and give one image each in turn. With the images of a step as the
    width, a class's images come in consecutive steps, and each meets a centre that was just updated.
    """

    length: int = 1
    width: int = 1

    def indices(self, key: np.uint64, positions: np.ndarray, size: int) -> np.ndarray:
        runs = -(-size // self.length)
        group, within = np.divmod(positions, self.width * self.length)
        turn, place = np.divmod(within, np.minimum(self.width, runs - group * self.width))
        run = hashing.shuffled(key, group * self.width + place, runs)
        first = (hashing.scramble(key, run) % self.length).astype(np.int64)
        return (run * self.length + (first + turn) % self.length) % size

    def aligned(self, position: int) -> int:
        return position


class ClassGroups:
    """Batches that hold `images` images of each of their classes.

    Each class is cut into groups of so many, and its last group is filled up with repeats. The classes'
    groups are laid end to end and dealt to the batches in turn, so that no batch gets two of one class.
    """

    def __init__(self, class_ends: np.ndarray, images: int, batch_size: int, ranks: int) -> None:
        if batch_size % images:
            raise UserError(f"batch_size {batch_size} must be a multiple of images_per_class {images}")
        if batch_size // images > len(class_ends):
            raise UserError(
                f"a batch of {batch_size} with images_per_class {images} takes {batch_size // images} "
                f"classes, but the data has only {len(class_ends)}"
            )
        self._images = images
        self._ends = np.asarray(class_ends, np.int64)
        self._sizes = np.diff(self._ends, prepend=0)
        # The ranks share one batch, unless there are too few classes for that.
        self._width = batch_size * ranks if batch_size * ranks // images <= len(class_ends) else batch_size
        self._batches = max(int(self._ends[-1]) // self._width, 1)
        self._groups = np.minimum(-(-self._sizes // images), self._batches)
        # A class too large to be dealt whole leaves room, which the others fill by coming more often.
        while (lacking := self._batches * self._width // images - int(self._groups.sum())) > 0:
            has_room = self._groups < self._batches
            self._groups = np.minimum(self._groups + max(lacking // int(has_room.sum()), 1), self._batches)
        self._dealt: tuple[np.uint64, np.ndarray, np.ndarray] | None = None

    def indices(self, key: np.uint64, positions: np.ndarray, size: int) -> np.ndarray:
        if not self._dealt or self._dealt[0] != key:
            order = np.argsort(hashing.scramble(key, np.arange(len(self._ends))))
            self._dealt = key, order, np.cumsum(self._groups[order])
        _, order, group_ends = self._dealt
        batch, within = np.divmod(positions, self._width)
        group = within // self._images * self._batches + hashing.shuffled(key, batch, self._batches)
        places = np.searchsorted(group_ends, group, side="right")
        classes = order[places]
        sizes = self._sizes[classes]
        own_group = group - (group_ends[places] - self._groups[classes])
        in_class = (own_group * self._images + within % self._images) % sizes
        starts = self._ends[classes] - sizes
        return starts + hashing.shuffled(hashing.scramble(~key, classes), in_class, sizes)

    def aligned(self, position: int) -> int:
        return -(-position // self._width) * self._width
