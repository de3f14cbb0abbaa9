"""Keeping some classes of a training set apart, to validate on."""

import numpy as np

from plsc.data import hashing
from plsc.data.dataset import StoredDataset
from plsc.data.images.sources import SelectedImages

MOST_CLASSES = 1000
MOST_IMAGES_A_CLASS = 20
_MOST_EXCESS = 1.25


def choose(dataset: StoredDataset, share: float, is_new: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    """The ids of the classes whose names' hashes fall below `share`, which stay the same as a set grows.

    Only classes that are `is_new` to the initial weights are taken, and those that are `is_first` come before
    all others. A class is skipped if it would take the held-out images far beyond `share`. At least two
    classes with two images each are taken. If there are not that many, no class is taken.
    """
    ids = np.asarray(dataset.class_ids)
    sizes = np.diff(dataset.class_ends, prepend=0)
    places = (hashing.uniform(hashing.stream("holdout"), dataset.class_names.hashes(ids), 1)[:, 0] + 1) / 2
    order = np.lexsort((places, ~is_first[ids]))
    order = order[is_new[ids][order]]
    room = _MOST_EXCESS * share * len(dataset)
    chosen: list[int] = []
    scorable = order[sizes[order] > 1]
    least = scorable[np.argsort(sizes[scorable] > room / 2, kind="stable")][:2]
    if len(least) < 2 or len(ids) < 4:
        return np.empty(0, np.int64)
    wanted = order[(places[order] < share) | is_first[ids][order]]
    most = min(MOST_CLASSES, len(ids) - 2)
    for row in dict.fromkeys([*least, *wanted]):
        if len(chosen) < 2 or (sizes[row] <= room and len(chosen) < most):
            chosen.append(row)
            room -= sizes[row]
    return np.sort(ids[chosen])


def hold_out(dataset: StoredDataset, class_ids: np.ndarray) -> StoredDataset:
    """The rest, with those classes as its `held_out`. They keep their ids, but are never a target."""
    sizes = np.diff(dataset.class_ends, prepend=0)
    leaves = np.isin(dataset.class_ids, class_ids)

    def part(indices: np.ndarray, rows: np.ndarray, counts: np.ndarray) -> StoredDataset:
        images = SelectedImages(dataset.images, indices)
        return StoredDataset(images, dataset.class_names, np.cumsum(counts[rows]), dataset.class_ids[rows])

    rest = part(np.flatnonzero(np.repeat(~leaves, sizes)), ~leaves, sizes)
    shown = dataset.some_images_of(dataset.class_ids[leaves], MOST_IMAGES_A_CLASS)
    rest.held_out = part(shown, leaves, np.minimum(sizes, MOST_IMAGES_A_CLASS))
    unshown = int(sizes[leaves].sum()) - len(shown)
    if unshown:
        rest.held_out.left_out.append(
            f"{unshown:,} image(s) beyond {MOST_IMAGES_A_CLASS} a class, which are "
            "neither trained on nor scored"
        )
    return rest
