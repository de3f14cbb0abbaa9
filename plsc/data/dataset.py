"""A training set: images in the order of their classes."""

import hashlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from plsc.data import hashing, index_cache
from plsc.data.images.decoding import BrokenImage
from plsc.data.images.sources import ImageSource, JoinedImages, SelectedImages
from plsc.data.names import ClassNames, as_array
from plsc.errors import UserError
from plsc.progress import progress

_FINGERPRINT_IMAGES = 8
# At most this much of a set is read to recognise it later.
_CONTENT_IMAGES = 20_000
_CONTENT_BYTES = 256 << 20


class Dataset(ABC):
    """Labelled images. Class ids run from 0 to `num_classes - 1`; `class_names` maps them back."""

    images: ImageSource
    class_names: ClassNames
    class_ends: np.ndarray  # For each class that has images, the index after its last image.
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
        starts = self._first_images(classes)
        ends = self._first_images(classes + 1)
        counts = np.minimum(ends - starts, most)
        rows = np.repeat(np.arange(len(classes)), counts)
        places = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
        return starts[rows] + places * (ends - starts)[rows] // counts[rows]

    def checksums(self, indices: np.ndarray) -> np.ndarray:
        """Rows of a class id and a checksum, for those of these images that can be read."""
        rows = []
        labelled = zip(indices.tolist(), self.labels_of(indices).tolist(), strict=True)
        for index, class_id in progress(labelled, "Reading each class", "images", len(indices)):
            with suppress(BrokenImage):
                digest = hashlib.sha1(self.images.read(index), usedforsecurity=False).digest()
                rows.append((class_id, int.from_bytes(digest[:7], "little")))
        return np.array(rows, np.int64).reshape(-1, 2)

    def _first_images(self, classes: np.ndarray) -> np.ndarray:
        """The index of each class's first image. It is found by bisection, since labels may not be stored."""
        low = np.zeros(len(classes), np.int64)
        high = np.full(len(classes), len(self))
        while (unknown := np.flatnonzero(low < high)).size:
            middle = (low[unknown] + high[unknown]) // 2
            before = self.labels_of(middle) < classes[unknown]
            low[unknown[before]] = middle[before] + 1
            high[unknown[~before]] = middle[~before]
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
        """Checksums that cover more than the fingerprint. Two sets differ if a mark that both have does."""
        return {}


class StoredDataset(Dataset):
    """Class `class_ids[k]` has the images from `class_ends[k - 1]` to `class_ends[k]`.

    Every kind of set is put in this order, so that labels take room per class and not per image, and a
    set gives the same batches once it is packed.
    """

    cameras: np.ndarray | None = None  # a number for each image, if the set has them
    roles: np.ndarray | None = None  # for each image, if the set is divided into queries and a gallery
    layout = ""  # the name of a public set's layout
    has_class_folders = False

    def __init__(
        self,
        images: ImageSource,
        class_names: ClassNames,
        class_ends: np.ndarray,
        class_ids: np.ndarray | None = None,
        left_out: Sequence[str] = (),  # what is stored beside the images and not used, in words
    ) -> None:
        self.images = images
        self.class_names = class_names
        self.class_ends = class_ends
        self.left_out = list(left_out)
        self.sources = [images]
        self.class_ids = np.arange(len(class_ends)) if class_ids is None else class_ids

    @classmethod
    def of_index(cls, images: ImageSource, name: str, index: index_cache.Arrays) -> "StoredDataset":
        names = ClassNames.of(name, index["labels"])
        dataset = cls(images, names, index["class_ends"], None, index["left_out"].tolist())
        dataset.cameras = index.get("cameras")
        dataset.roles = index.get("roles")
        dataset.has_class_folders = bool(index.get("are_folders", False))
        return dataset

    def part(self, indices: np.ndarray) -> "StoredDataset":
        """These images, which are in ascending order. The classes keep their ids."""
        _, class_ids, ends = group_by_class(self.labels_of(indices))
        part = StoredDataset(SelectedImages(self.images, indices), self.class_names, ends, class_ids)
        part.cameras = None if self.cameras is None else self.cameras[indices]
        part.layout = self.layout
        return part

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
        """A checksum of the images. For a large set, it covers a sample, and others cover the listing."""
        content = hashlib.sha1(usedforsecurity=False)
        unread = len(self)
        for _, encoded in self.sample():
            content.update(encoded)
            unread -= 1
        listing = self.images.listing(np.append(0, self.class_ends[:-1])) if unread else {}
        sums = {kind: f"{zlib.crc32(np.ascontiguousarray(each).data):08x}" for kind, each in listing.items()}
        return {"images": content.hexdigest(), **sums}

    def sample(self) -> Iterator[tuple[int, bytes]]:
        """All images of a small set, and always the same ones of a large set. A broken one is empty."""
        places = np.arange(min(len(self), _CONTENT_IMAGES))
        read = 0
        for index in hashing.shuffled(hashing.stream("content"), places, len(self)).tolist():
            try:
                encoded = self.images.read(index)
            except BrokenImage:
                encoded = b""
            yield index, encoded
            read += len(encoded)
            if read > _CONTENT_BYTES:
                return

    def marked(self) -> "StoredDataset":
        """Add a checksum to the class names, which tells them from those of another set of the same name."""
        if len(self.class_names.sets) == 1:
            mark = zlib.crc32(b"".join(self._some_images()))
            self.class_names = replace(self.class_names, marks=(f"{mark:08x}",))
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
            self.class_names = replace(self.class_names, unused=num_classes - self.num_classes)
            return self
        labels = as_array(numbers)[self.class_ids]
        if labels[-1] >= num_classes:
            first = int(np.searchsorted(labels, num_classes))
            raise UserError(
                f"{self.describe(int(self.class_ends[first - 1]) if first else 0)}: label {labels[first]} "
                f"is not below num_classes ({num_classes}); raise num_classes to {labels[-1] + 1}, "
                "or leave it out to have the labels renumbered"
            )
        names = replace(self.class_names, sets=((self.class_names.sets[0][0], range(num_classes)),), unused=0)
        self.class_names = names
        self.class_ids = labels
        return self


def join(datasets: Sequence[StoredDataset]) -> StoredDataset:
    """One set after another, with their classes kept apart."""
    if len(datasets) == 1:
        return datasets[0]
    ends = []
    ids = []
    images_before = 0
    classes_before = 0
    for dataset in datasets:
        ends.append(dataset.class_ends + images_before)
        ids.append(dataset.class_ids + classes_before)
        images_before += len(dataset)
        classes_before += dataset.num_classes
    sets = tuple(part for dataset in datasets for part in dataset.class_names.sets)
    names = ClassNames(sets, marks=tuple(mark for each in datasets for mark in each.class_names.set_marks()))
    sources = [each.images for each in datasets]
    left_out = [note for each in datasets for note in each.left_out]
    joined = StoredDataset(JoinedImages(sources), names, np.concatenate(ends), np.concatenate(ids), left_out)
    joined.sources = sources
    cameras = [each.cameras for each in datasets if each.cameras is not None]
    if len(cameras) == len(datasets):  # No class is in two sets, so their cameras' numbers may coincide.
        joined.cameras = np.concatenate(cameras)
    joined.has_class_folders = any(each.has_class_folders for each in datasets)
    return joined


def group_by_class(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The stable order that sorts images by label, the distinct labels, and where each one's images end."""
    order = np.argsort(labels, kind="stable")
    ordered = labels[order]
    ends = np.append(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1, len(labels))
    return order, ordered[ends - 1], ends
