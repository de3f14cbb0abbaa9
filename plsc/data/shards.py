"""What tar shards and parquet files share: finding them, one index over all, and reading by position."""

import logging
import os
import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from plsc.data import index_cache
from plsc.data.dataset import StoredDataset
from plsc.data.decoding import MAX_IMAGE_BYTES, BrokenImage
from plsc.data.labels import LabelReader
from plsc.data.names import ClassNames
from plsc.data.sources import ImageSource
from plsc.errors import UserError

log = logging.getLogger(__name__)

_TRAIN = re.compile(r"(^|[^a-z])train", re.IGNORECASE)
_OTHER_SPLIT = re.compile(r"(^|[^a-z])(test|val|valid|validation|dev|eval)([^a-z]|$)", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)[0-9]+-of-([0-9]+)")

# For each image of a file: its label, and a number for each of the source's FIELDS.
Scan = Callable[[Path], Iterable[tuple[str, Sequence[int]]]]


class ShardImages(ImageSource):
    """Image i is the `size[i]` bytes at `start[i]` of file number `shard[i]`."""

    FIELDS: tuple[str, ...] = ("start", "size")

    def __init__(self, files: Sequence[Path], index: index_cache.Arrays) -> None:
        self._files, self._index = files, index

    def __len__(self) -> int:
        return len(self._index["shard"])

    def describe(self, index: int) -> str:
        return f"{self._files[self._index['shard'][index]]} sample {self._index['row'][index]}"

    def read(self, index: int) -> bytes:
        size = self._index["size"].item(index)
        if size > MAX_IMAGE_BYTES:
            raise BrokenImage(f"{size:,} bytes is above the limit of {MAX_IMAGE_BYTES >> 20} MiB")
        return self._bytes(index, self._index["start"].item(index), size)

    def listing(self, class_starts: np.ndarray) -> dict[str, np.ndarray]:
        return {"sizes": self._index["size"].astype(np.uint32)}

    def _bytes(self, index: int, start: int, size: int) -> bytes:
        # Opened for each image: a set can have more files than a process may hold open.
        try:
            descriptor = os.open(self._files[self._index["shard"].item(index)], os.O_RDONLY)
            try:
                return os.pread(descriptor, size, start)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise BrokenImage(error.strerror) from None


def open_shards(
    root: Path, found: Sequence[Path], source: type[ShardImages], scan: Scan, label_column: str | None
) -> StoredDataset:
    files = _training_split(root, sorted(found))
    _note_gaps(files)
    kind = f"{source.__name__} {label_column} {root}"
    index = index_cache.load_or_build(kind, lambda: _build_index(files, source.FIELDS, scan), data=files)
    return StoredDataset(source(files, index), ClassNames.of(root.name, index["labels"]), index["class_ends"])


def _training_split(root: Path, files: list[Path]) -> list[Path]:
    names = {file: str(file.relative_to(root)) for file in files}
    others = [file for file, name in names.items() if _OTHER_SPLIT.search(name) and not _TRAIN.search(name)]
    if not others or len(others) == len(files):
        return files
    log.warning("%s: passed over %d file(s) of other splits, such as %s", root, len(others), names[others[0]])
    return sorted(set(files) - set(others))


def _note_gaps(files: Sequence[Path]) -> None:
    series = [match.groups() for file in files if (match := _NUMBERED.match(str(file)))]
    for stem, count in set(series) if len(files) > 1 else ():
        if (present := series.count((stem, count))) < int(count):
            log.warning("%s*-of-%s: only %d of these files are here", stem, count, present)


def _build_index(files: Sequence[Path], fields: Sequence[str], scan: Scan) -> index_cache.Arrays:
    labels, columns = LabelReader(), {name: array("q") for name in ("shard", "row", *fields)}
    for shard, file in enumerate(tqdm(files, "Indexing", unit=" files", delay=2)):
        for row, (label, place) in enumerate(scan(file)):
            labels.add(label)
            for column, number in zip(columns.values(), (shard, row, *place), strict=True):
                column.append(number)
    if not columns["row"]:
        raise UserError(f"{files[0]}{' and the files beside it' * (len(files) > 1)}: there are no images")
    order, classes = labels.grouped(lambda at: f"{files[columns['shard'][at]]} sample {columns['row'][at]}")
    arrays = {name: np.asarray(column) for name, column in columns.items()}
    return classes | {
        name: each.astype(np.min_scalar_type(each.max()))[order] for name, each in arrays.items()
    }
