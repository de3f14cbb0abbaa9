"""A training set: images in the order of their classes."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from plsc.data.decoding import BrokenImage
from plsc.data.names import ClassNames, as_array
from plsc.data.sources import ImageSource, JoinedImages
from plsc.errors import UserError

_FINGERPRINT_IMAGES = 8


class Dataset(ABC):
    """Labelled images. Class ids run from 0 to `num_classes - 1`; `class_names` maps them back."""

    images: ImageSource
    class_names: ClassNames

    def __len__(self) -> int:
        return len(self.images)

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def labels(self) -> np.ndarray:
        """The class id of every image, made afresh on each use."""
        return self.labels_of(np.arange(len(self)))

    def describe(self, index: int) -> str:
        return self.images.describe(index)

    @abstractmethod
    def labels_of(self, indices: np.ndarray) -> np.ndarray:
        """The int64 class ids of these images."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Tells data sets apart, and stays the same when one is moved or packed."""


class StoredDataset(Dataset):
    """Class `class_ids[k]` has the images from `class_ends[k - 1]` to `class_ends[k]`.

    Every kind of set is put in this order, so that labels take room per class and not per image, and a
    set gives the same batches once it is packed.
    """

    def __init__(
        self,
        images: ImageSource,
        class_names: ClassNames,
        class_ends: np.ndarray,
        class_ids: np.ndarray | None = None,
    ) -> None:
        self.images = images
        self.class_names = class_names
        self.class_ends = class_ends
        self.class_ids = np.arange(len(class_ends)) if class_ids is None else class_ids

    def labels_of(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray(self.class_ids[np.searchsorted(self.class_ends, indices, side="right")])

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(str(self.num_classes).encode())
        for array in (self.class_ids, self.class_ends, *(as_array(x) for _, x in self.class_names.sets)):
            digest.update(array.tobytes())
        for sample in range(_FINGERPRINT_IMAGES):
            with suppress(BrokenImage):
                digest.update(self.images.read(len(self) * sample // _FINGERPRINT_IMAGES))
        return digest.hexdigest()[:32]

    def with_num_classes(self, num_classes: int) -> "StoredDataset":
        """The same images under a given class count, where a numeric label is the class id itself."""
        numbers = self.class_names.numbers()
        if numbers is None:
            if self.num_classes > num_classes:
                raise UserError(
                    f"num_classes is {num_classes} but the data has {self.num_classes} classes; "
                    "leave num_classes out to use them all"
                )
            names = replace(self.class_names, unused=num_classes - self.num_classes)
            return StoredDataset(self.images, names, self.class_ends, self.class_ids)
        labels = as_array(numbers)[self.class_ids]
        if labels[-1] >= num_classes:
            first = int(np.searchsorted(labels, num_classes))
            raise UserError(
                f"{self.describe(int(self.class_ends[first - 1]) if first else 0)}: label {labels[first]} "
                f"is not below num_classes ({num_classes}); raise num_classes to {labels[-1] + 1}, "
                "or leave it out to have the labels renumbered"
            )
        names = ClassNames.of(self.class_names.sets[0][0], range(num_classes))
        return StoredDataset(self.images, names, self.class_ends, labels)


def join(datasets: Sequence[StoredDataset]) -> StoredDataset:
    """One set after another, with their classes kept apart."""
    if len(datasets) == 1:
        return datasets[0]
    ends, ids, images_before, classes_before = [], [], 0, 0
    for dataset in datasets:
        ends.append(dataset.class_ends + images_before)
        ids.append(dataset.class_ids + classes_before)
        images_before += len(dataset)
        classes_before += dataset.num_classes
    names = ClassNames(tuple(part for dataset in datasets for part in dataset.class_names.sets))
    images = JoinedImages([dataset.images for dataset in datasets])
    return StoredDataset(images, names, np.concatenate(ends), np.concatenate(ids))


def group_by_class(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The stable order that sorts images by label, the distinct labels, and where each one's images end."""
    order = np.argsort(labels, kind="stable")
    ordered = labels[order]
    ends = np.append(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1, len(labels))
    return order, ordered[ends - 1], ends
