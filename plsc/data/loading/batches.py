"""The pixels at a place in an epoch, as a pure function of the seed and that place."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from plsc import own_code
from plsc.data import hashing
from plsc.data.formats.arrays import as_array, require_kind
from plsc.data.images.augmentation import Augmentation
from plsc.data.images.decoding import resize
from plsc.data.images.sources import ImageSource
from plsc.data.loading.order import Order, Visits
from plsc.errors import UserError
from plsc.preprocessing import ArrayKind, Resizing
from plsc.settings import checked

log = logging.getLogger(__name__)

# So many broken images are allowed beside the share, which means little early in a run or in a tiny set.
_BROKEN_ALLOWANCE = 10
_REPLACEMENT_ATTEMPTS = 50

# The indices of the images in a batch, and a message for each broken image met on the way.
Outcome = tuple[np.ndarray, dict[int, str]]
Transform = Callable[[np.ndarray, np.random.Generator], Any]


@dataclass
class BatchMaker:
    images: ImageSource
    seed: int
    augmentation: Augmentation
    keep_decoded: bool = False
    order: Order = field(default_factory=Visits)
    resizing: Resizing = Resizing()
    transform: Transform | None = None
    _decoded: dict[int, np.ndarray] = field(default_factory=dict)

    def make(self, epoch: int, start: int, out: np.ndarray) -> Outcome:
        """Fill `out` with the epoch's images from position `start` on."""
        positions = np.arange(start, start + len(out))
        indices = self.order.indices(hashing.stream("order", self.seed, epoch), positions, len(self.images))
        broken = {}
        for row, message in self._fill(indices, out).items():
            broken[int(indices[row])] = message
            indices[row] = self._replace(epoch, start + row, out[row : row + 1], broken)
        if not self.images.array:
            self.augmentation.apply(out, hashing.stream("augmentation", self.seed, epoch), positions)
        if self.transform:
            for row, index in enumerate(indices.tolist()):
                random = np.random.default_rng([self.seed, epoch, start + row])
                out[row] = self._transformed(np.array(out[row]), index, random)
        return indices, broken

    def _transformed(self, given: np.ndarray, index: int, random: np.random.Generator) -> np.ndarray:
        assert self.transform
        what = f"transform {own_code.name_of(self.transform)}"
        with own_code.running(lambda: f"{what}, on {self.images.describe(index)},"):
            result = self.transform(given, random)
        array = as_array(result, f"the result of {what}")
        if self.images.array:
            return require_kind(array, self.images.array, f"the result of {what}", "it was given")
        found = ArrayKind(array.dtype.name, array.shape)
        if not found.is_rgb:
            raise UserError(f"{what} must return a uint8 RGB array [height, width, 3], not {found}")
        return resize(np.ascontiguousarray(array), given.shape[:2], self.resizing.resize_filter)

    def _fill(self, indices: np.ndarray, out: np.ndarray) -> dict[int, str]:
        if not self.keep_decoded:
            return self.images.fill(indices, out, self.resizing)
        failures = {}
        for row, index in enumerate(indices.tolist()):
            if index in self._decoded:
                out[row] = self._decoded[index]
            elif failure := self.images.fill(indices[row : row + 1], out[row : row + 1], self.resizing):
                failures[row] = failure[0]
            else:
                self._decoded[index] = out[row].copy()
        return failures

    def _replace(self, epoch: int, position: int, out: np.ndarray, broken: dict[int, str]) -> int:
        key = hashing.stream("replacement", self.seed, epoch, position)
        for index in (hashing.scramble(key, np.arange(_REPLACEMENT_ATTEMPTS)) % len(self.images)).tolist():
            failure = self._fill(np.array([index]), out)
            if not failure:
                return index
            broken[index] = failure[0]
        raise UserError(f"{_REPLACEMENT_ATTEMPTS} images in a row are broken, such as {failure[0]}")


class BrokenTally:
    """Names each broken image once, and stops when they exceed a share of the images read."""

    def __init__(self, dataset_size: int, max_share: float) -> None:
        self.indices: set[int] = set()
        self._dataset_size = dataset_size
        self._max_share = checked("max_broken_share", max_share)
        self._read = 0

    def add(self, read: int, broken: dict[int, str]) -> None:
        self._read = min(self._read + read, self._dataset_size)
        allowed = _BROKEN_ALLOWANCE + self._max_share * self._read if self._max_share else 0
        for index, message in broken.items():
            if index in self.indices:
                continue
            self.indices.add(index)
            if len(self.indices) > allowed:
                raise UserError(
                    f"{message}; with {len(self.indices)} broken among {self._read} images read, that is "
                    f"above max_broken_share ({self._max_share:g}). `plsc dataset inspect` lists them all"
                )
            log.warning("skipped broken image %d: %s", len(self.indices), message)
