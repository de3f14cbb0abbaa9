"""A Python caller's own data: anything with a length whose item is `(array, label)`."""

from typing import Any

import numpy as np

from plsc import own_code
from plsc.data.dataset import StoredDataset, group_by_class
from plsc.data.images.decoding import BrokenImage
from plsc.data.images.sources import ImageSource, SelectedImages
from plsc.data.names import ClassNames
from plsc.errors import UserError
from plsc.preprocessing import ArrayKind
from plsc.progress import progress

_KEPT_TYPES = ("bool", "uint8", "int32", "int64", "float32")
_MOST_CLASSES = 2**31 - 1
_ITEMS_READ_TWICE = 256


def as_array(given: Any, what: str) -> np.ndarray:
    """In a type that Paddle's layers take: other floats become float32, and other integers int64."""
    try:
        array = np.asarray(given)
    except (ValueError, TypeError):
        array = np.empty(0, object)
    if array.dtype.kind not in "buif" or not array.size:
        raise UserError(f"{what} must be an array of numbers, not {given!r:.80}")
    dtype = array.dtype.name
    if dtype not in _KEPT_TYPES:
        dtype = "float32" if array.dtype.kind == "f" else "int64"
    array = array.astype(dtype, copy=False)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise UserError(f"{what} holds a number that is not finite")
    return array


def require_kind(array: np.ndarray, kind: ArrayKind, what: str, other: str) -> np.ndarray:
    found = ArrayKind(array.dtype.name, array.shape)
    if found != kind:
        raise UserError(f"{what} is {found}, but {other} {kind}; all need one shape and dtype")
    return array


class OwnItems(ImageSource):
    """Reads every item once, to check it and to learn its label."""

    may_change = True

    def __init__(self, data: Any, num_classes: int | None) -> None:
        if isinstance(data, str | bytes) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
            raise UserError(
                f"data must have a length, and items (array, label) by number; it is {type(data).__name__}. "
                "Give a path as data_dir"
            )
        with own_code.running(lambda: "len(data)"):
            self._data = data
            self.labels = np.empty(len(data), np.int64)
        if not len(self):
            raise UserError("data is empty")
        first = self._item(0)[0]
        kind = ArrayKind(first.dtype.name, first.shape)
        low = np.inf
        high = -np.inf
        for index in progress(range(len(self)), "Checking", "items"):
            array, label = self._item(index)
            require_kind(array, kind, f"the array of data[{index}]", "that of data[0] is")
            if not 0 <= label < (num_classes or _MOST_CLASSES):
                limit = f"num_classes - 1 ({num_classes - 1})" if num_classes else f"{_MOST_CLASSES - 1:,}"
                raise UserError(f"data[{index}] has the label {label}; labels are 0 to {limit}")
            self.labels[index] = label
            low = min(low, float(array.min()))
            high = max(high, float(array.max()))
        self.kind = ArrayKind(kind.dtype, kind.shape, low, high)
        self.array = self.kind
        sample = np.unique(np.arange(_ITEMS_READ_TWICE) * len(self) // _ITEMS_READ_TWICE).tolist()
        self._is_steady = all(self._bytes(index) == self._bytes(index) for index in sample)

    def __len__(self) -> int:
        return len(self.labels)

    def describe(self, index: int) -> str:
        return f"data[{index}]"

    def read(self, index: int) -> bytes:
        """The bytes that identify an item. Data that augments itself is identified by its labels alone."""
        if not self._is_steady:
            raise BrokenImage("it changes between reads")
        return self._bytes(index)

    def pixels(self, index: int, size: tuple[int, int]) -> np.ndarray:
        array, label = self._item(index)
        if label != self.labels[index]:
            raise UserError(f"data[{index}] had the label {self.labels[index]}, and now has {label}")
        return require_kind(array, self.kind, f"the array of data[{index}]", "it was")

    def dataset(self, num_classes: int | None, as_images: bool) -> StoredDataset:
        """`as_images` lets RGB arrays be resized, augmented and normalised as image files are."""
        self.array = None if as_images else self.kind
        order, ids, ends = group_by_class(self.labels)
        names = ClassNames.of("data", range(num_classes or int(ids[-1]) + 1))
        return StoredDataset(SelectedImages(self, order), names, ends, ids)

    def _bytes(self, index: int) -> bytes:
        return self.pixels(index, (0, 0)).tobytes()

    def _item(self, index: int) -> tuple[np.ndarray, int]:
        with own_code.running(lambda: f"data[{index}]"):
            item = self._data[index]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise UserError(f"data[{index}] must be a pair (array, label), not {item!r:.80}")
        # A copy, since the data may hand out one buffer again and again.
        array = as_array(item[0], f"the first part of data[{index}]").copy()
        label = np.asarray(item[1])
        if label.size != 1 or label.dtype.kind not in "iu":
            raise UserError(f"data[{index}] has the label {item[1]!r:.80}; a label is a whole number from 0")
        return array, label.item()
