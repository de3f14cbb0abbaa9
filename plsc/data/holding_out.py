"""Keeping some classes of a training set apart, to validate on."""

import numpy as np

from plsc.data import hashing
from plsc.data.dataset import StoredDataset
from plsc.data.sources import ImageSource
from plsc.errors import UserError

MOST_CLASSES, MOST_IMAGES_A_CLASS = 1000, 20


class _Selection(ImageSource):
    def __init__(self, source: ImageSource, indices: np.ndarray) -> None:
        self._source, self._indices = source, indices.astype(np.min_scalar_type(len(source)))

    def __len__(self) -> int:
        return len(self._indices)

    def read(self, index: int) -> bytes:
        return self._source.read(self._indices.item(index))

    def describe(self, index: int) -> str:
        return self._source.describe(self._indices.item(index))

    def listing(self, class_starts: np.ndarray) -> dict[str, np.ndarray]:
        return self._source.listing(self._indices[class_starts].astype(np.int64))


def hold_out(dataset: StoredDataset, share: float, seed: int) -> StoredDataset:
    """The rest, with those classes as its `held_out`. They keep their ids, but are never a target."""
    sizes = np.diff(dataset.class_ends, prepend=0)
    able, count = np.flatnonzero(sizes > 1), min(max(round(share * len(sizes)), 2), MOST_CLASSES)
    count = min(count, len(able), len(sizes) - 2)
    if count < 2:
        raise UserError(
            "holdout_share needs two classes with two images or more, and two others to train on; "
            "give --holdout_share 0 to train on all"
        )
    chosen = np.sort(able[hashing.shuffled(hashing.stream("holdout", seed), np.arange(count), len(able))])
    stays = np.ones(len(sizes), bool)
    stays[chosen] = False

    def part(indices: np.ndarray, rows: np.ndarray, counts: np.ndarray) -> StoredDataset:
        images = _Selection(dataset.images, indices)
        return StoredDataset(images, dataset.class_names, np.cumsum(counts[rows]), dataset.class_ids[rows])

    rest = part(np.flatnonzero(np.repeat(stays, sizes)), stays, sizes)
    shown = dataset.some_images_of(dataset.class_ids[chosen], MOST_IMAGES_A_CLASS)
    rest.held_out = part(shown, chosen, np.minimum(sizes, MOST_IMAGES_A_CLASS))
    return rest
