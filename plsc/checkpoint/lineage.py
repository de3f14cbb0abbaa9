"""What the starting weights have seen of a dataset, by its labels and by its images."""

from functools import cached_property

import numpy as np

from plsc.checkpoint.manifest import Lineage
from plsc.data.dataset import StoredDataset
from plsc.distributed import job

NOTHING = Lineage(
    np.empty(0, np.int64), np.empty(0, np.uint32), np.empty(0, np.uint32), np.empty((0, 2), np.int64)
)
# For a larger dataset, only about this many images are read: an equal share of each class, and at least one.
_MOST_IMAGES_READ = 50_000


class Acquaintance:
    """`stored` has the classes as the files do, and `merged_ids` the id that each has in the run.

    Call its methods on every rank.
    """

    def __init__(
        self,
        earlier: Lineage,
        stored: StoredDataset,
        merged_ids: np.ndarray | None,
        namesakes: np.ndarray,
        labels_match: bool,
    ) -> None:
        """`namesakes` has the last run's class with the same label, or -1, for each class of this run.

        `labels_match` is the user's word that equal labels are equal classes.
        """
        self._earlier = earlier
        self._stored = stored
        self._merged_ids = merged_ids
        self._labels_match = labels_match
        self._ids = np.asarray(stored.class_ids)
        self.namesakes = namesakes
        self.was_held_out = np.zeros(len(namesakes), bool)
        if len(earlier.held_out):
            self.was_held_out = np.isin(namesakes, earlier.held_out)
            self.namesakes = np.where(self.was_held_out, -1, namesakes)  # Their centres were never trained.

    def is_new(self) -> np.ndarray:
        """For each class, whether it has never been trained on, under any of its labels."""
        earlier = self._earlier
        is_new = self.namesakes < 0 if self._labels_match else np.ones(len(self.namesakes), bool)
        if not len(earlier.names) and not len(earlier.numbers):
            return is_new
        # Positions name other classes in another set, but only its images can show that it is another.
        is_other_set = False
        if len(earlier.checksums) and len(self._checksums):
            by_image = self._with_a_known_image(self._checksums)
            is_new[by_image] = False
            is_other_set = not len(by_image) and not self._labels_match
        known = earlier.names if is_other_set else np.union1d(earlier.names, earlier.numbers)
        is_new[self._in_the_run(self._ids[np.isin(self._hashes, known)])] = False
        return is_new

    def seen_in_any_image(self, classes: np.ndarray) -> np.ndarray:
        """Those of a few classes that were trained on. Unlike `is_new`, it reads all their images."""
        if len(self._stored) <= _MOST_IMAGES_READ or not len(self._earlier.checksums):
            return np.empty(0, np.int64)
        members = self._ids[np.isin(self._in_the_run(self._ids), classes)]
        return self._with_a_known_image(self._read(members, len(self._stored)))

    def is_same_as_namesake(self) -> np.ndarray:
        """For each class, whether it shares an image with the earlier class that has the same label."""
        is_same = np.zeros(len(self.namesakes), bool)
        if len(self._earlier.checksums):
            ids, checksums = self._checksums.T
            ours = _as_keys(np.stack([self.namesakes[ids], checksums], axis=1))
            is_same[ids[np.isin(ours, _as_keys(self._earlier.checksums)) & (self.namesakes[ids] >= 0)]] = True
        return is_same

    def after_training(self, held_out: np.ndarray) -> Lineage:
        earlier = self._earlier
        trained = ~np.isin(self._in_the_run(self._ids), held_out)
        are_positions = self._stored.class_names.are_positions(self._ids)
        old = np.unique(earlier.checksums[:, 1])
        new = self._checksums[~np.isin(self._checksums[:, 0], held_out)]
        return Lineage(
            held_out,
            np.union1d(earlier.names, self._hashes[trained & ~are_positions]),
            np.union1d(earlier.numbers, self._hashes[trained & are_positions]),
            np.concatenate([new, np.stack([np.full_like(old, -1), old], axis=1)]),
        )

    @cached_property
    def _hashes(self) -> np.ndarray:
        return self._stored.class_names.hashes(self._ids)

    @cached_property
    def _checksums(self) -> np.ndarray:
        if len(self._stored) <= _MOST_IMAGES_READ:
            return self._read(self._ids, len(self._stored))
        per_class = max(_MOST_IMAGES_READ // len(self._ids), 1)
        return self._read(self._ids, per_class)

    def _read(self, classes: np.ndarray, most: int) -> np.ndarray:
        share = np.array_split(self._stored.some_images_of(classes, most), job.world_size())[job.rank()]
        rows = np.concatenate(job.all_gather_array(self._stored.checksums(share)))
        rows[:, 0] = self._in_the_run(rows[:, 0])
        return rows

    def _with_a_known_image(self, rows: np.ndarray) -> np.ndarray:
        return np.unique(rows[np.isin(rows[:, 1], self._earlier.checksums[:, 1]), 0])

    def _in_the_run(self, ids: np.ndarray) -> np.ndarray:
        return ids if self._merged_ids is None else self._merged_ids[ids]


def _as_keys(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows).view("S16")[:, 0]
