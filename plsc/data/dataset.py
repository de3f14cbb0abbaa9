"""A training set: images in the order of their classes."""

import hashlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from plsc.data import hashing
from plsc.data.decoding import BrokenImage
from plsc.data.names import ClassNames, as_array
from plsc.data.sources import ImageSource, JoinedImages
from plsc.errors import UserError

_FINGERPRINT_IMAGES = 8
# How much of a set is read to know it again.
_CONTENT_IMAGES, _CONTENT_BYTES = 20_000, 256 << 20


class Dataset(ABC):
    """Labelled images. Class ids run from 0 to `num_classes - 1`; `class_names` maps them back."""

    images: ImageSource
    class_names: ClassNames
    held_out: "StoredDataset | None" = None  # classes that are kept for validation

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

    def some_images_of(self, classes: np.ndarray, most: int) -> np.ndarray:
        """Up to `most` of each of these classes, evenly spread. A class's images lie together."""
        starts, ends = (self._first_images(each) for each in (classes, classes + 1))
        counts = np.minimum(ends - starts, most)
        rows = np.repeat(np.arange(len(classes)), counts)
        places = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
        return starts[rows] + places * (ends - starts)[rows] // counts[rows]

    def _first_images(self, classes: np.ndarray) -> np.ndarray:
        """By bisection, since a set need not hold its labels."""
        low, high = np.zeros(len(classes), np.int64), np.full(len(classes), len(self))
        while (unknown := np.flatnonzero(low < high)).size:
            middle = (low[unknown] + high[unknown]) // 2
            before = self.labels_of(middle) < classes[unknown]
            low[unknown[before]], high[unknown[~before]] = middle[before] + 1, middle[~before]
        return low

    @abstractmethod
    def labels_of(self, indices: np.ndarray) -> np.ndarray:
        """The int64 class ids of these images."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Tells data sets apart, and stays the same when one is moved or packed."""

    @cached_property
    def marks(self) -> dict[str, str]:
        """A closer look than the fingerprint takes. Two sets differ if any mark that both have does."""
        return {}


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
        for encoded in self._some_images():
            digest.update(encoded)
        return digest.hexdigest()[:32]

    @cached_property
    def marks(self) -> dict[str, str]:
        """The images themselves, or in a large set a sample of them and what its listing says of the rest."""
        places = np.arange(min(len(self), _CONTENT_IMAGES))
        content, read, unread = hashlib.sha1(usedforsecurity=False), 0, len(self)
        for index in hashing.shuffled(hashing.stream("content"), places, len(self)).tolist():
            with suppress(BrokenImage):
                content.update(encoded := self.images.read(index))
                read += len(encoded)
            unread -= 1
            if read > _CONTENT_BYTES:
                break
        listing = self.images.listing(np.append(0, self.class_ends[:-1])) if unread else {}
        sums = {
            kind: f"{zlib.crc32(np.ascontiguousarray(values).data):08x}" for kind, values in listing.items()
        }
        return {"images": content.hexdigest(), **sums}

    def marked(self) -> "StoredDataset":
        """With a mark in its class names, by which they are told from those of a set with the same name."""
        if len(self.class_names.sets) == 1:
            self.class_names = replace(
                self.class_names, marks=(f"{zlib.crc32(b''.join(self._some_images())):08x}",)
            )
        return self

    def _some_images(self) -> Iterator[bytes]:
        for sample in range(_FINGERPRINT_IMAGES):
            with suppress(BrokenImage):
                yield self.images.read(len(self) * sample // _FINGERPRINT_IMAGES)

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
        names = replace(self.class_names, sets=((self.class_names.sets[0][0], range(num_classes)),), unused=0)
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
    sets = tuple(part for dataset in datasets for part in dataset.class_names.sets)
    names = ClassNames(sets, marks=tuple(mark for each in datasets for mark in each.class_names.set_marks()))
    images = JoinedImages([dataset.images for dataset in datasets])
    return StoredDataset(images, names, np.concatenate(ends), np.concatenate(ids))


def group_by_class(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The stable order that sorts images by label, the distinct labels, and where each one's images end."""
    order = np.argsort(labels, kind="stable")
    ordered = labels[order]
    ends = np.append(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1, len(labels))
    return order, ordered[ends - 1], ends
