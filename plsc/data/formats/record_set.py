"""A RecordIO file as a training set.

The header record and `property` are not consulted: writers disagree on them, and their float32 bounds are
inexact in large sets. A record is an image if it has image bytes, and its own label gives its class.
"""

import mmap
import os
import re
import warnings
import weakref
from array import array
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from plsc.data import index_cache
from plsc.data.cameras import camera_number
from plsc.data.dataset import StoredDataset, group_by_class
from plsc.data.formats import recordio
from plsc.data.formats.recordio import BadRecord
from plsc.data.formats.text_table import read_lines
from plsc.data.images.decoding import BrokenImage
from plsc.data.images.sources import ImageSource
from plsc.data.names import ClassNames
from plsc.errors import UserError
from plsc.progress import progress

NAMES_SUFFIX = ".classes"
CAMERAS_SUFFIX = ".cameras"  # A line for each image, from key 1 on.
_CHUNK_RECORDS = 1 << 16
_SPLIT = 1 << 31  # This bit is set in the size of a record that has several frames.
_START = np.dtype(
    [
        ("magic", "<u4"),
        ("word", "<u4"),
        ("label_count", "<u4"),
        ("label", "<f4"),
        ("ids", "<u8", 2),
        ("listed_label", "<f4"),
    ]
)


class RecordImages(ImageSource):
    """Image i is the `sizes[i]` bytes at `starts[i]`; for a split record, those bytes are its frames."""

    def __init__(self, path: Path, starts: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> None:
        self._path = path
        self._starts = starts
        self._sizes = sizes
        self.keys = keys
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordImages, (self._path, self._starts, self._sizes, self.keys)

    def __len__(self) -> int:
        return len(self._starts)

    def describe(self, index: int) -> str:
        return f"{self._path} key {self.keys[index]}"

    def listing(self, class_starts: np.ndarray) -> dict[str, np.ndarray]:
        return {"record sizes": self._sizes}

    def read(self, index: int) -> bytes:
        size = self._sizes.item(index)
        try:
            content = os.pread(self._descriptor, size & ~_SPLIT, self._starts.item(index))
            if size & _SPLIT:
                return recordio.parse_payload(recordio.read_payload(content, 0)[0]).image
        except (OSError, BadRecord) as error:
            raise BrokenImage(str(error)) from None
        return content


def open_record_set(path: Path) -> StoredDataset:
    files = [file for file in (path, path.with_suffix(".idx")) if file.is_file()]
    index = index_cache.load_or_build("rec", lambda _: _build_index(*files), data=files[:1], lists=files[1:])
    images = RecordImages(path, index["starts"], index["sizes"], index["keys"])
    dataset = StoredDataset.of_index(images, path.parent.name, index)
    names_file = path.with_suffix(NAMES_SUFFIX)
    if names_file.exists():
        names = ClassNames.load(names_file)
        labels = index["labels"]
        if labels[-1] >= len(names):
            raise UserError(
                f"{names_file} names {len(names)} classes, but {path.name} has label {labels[-1]}"
            )
        dataset.class_names = names
        dataset.class_ids = labels
    cameras_file = path.with_suffix(CAMERAS_SUFFIX)
    if cameras_file.exists():
        cameras = np.fromiter((camera_number(line) for _, line in read_lines(cameras_file)), np.int64)
        if len(cameras) < index["keys"].max():
            raise UserError(f"{cameras_file} has fewer lines than {path.name} has images")
        dataset.cameras = cameras[index["keys"] - 1]
    return dataset


def _build_index(path: Path, idx_file: Path | None = None) -> index_cache.Arrays:
    if path.stat().st_size == 0:
        raise UserError(f"{path} is empty")
    with open(path, "rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    keys, offsets = _read_idx(idx_file) if idx_file else _scan(path, content)
    starts = np.empty(len(keys), np.int64)
    sizes = np.empty(len(keys), np.uint32)
    labels = np.empty(len(keys), np.float32)
    ends = np.empty(len(keys), np.int64)
    with progress(None, f"Indexing {path.name}", "records", len(keys)) as bar:
        for first in range(0, len(keys), _CHUNK_RECORDS):
            chunk = slice(first, first + _CHUNK_RECORDS)
            located = _locate_images(path, content, keys[chunk], offsets[chunk])
            starts[chunk], sizes[chunk], labels[chunk], ends[chunk] = located
            content.madvise(mmap.MADV_DONTNEED)  # Or the whole file would count as this process's memory.
            bar.update(len(located[0]))

    def refuse_first(faulty: np.ndarray, cause: str) -> None:
        if faulty.any():
            row = faulty.argmax()
            raise UserError(f"{path} key {keys[row]}: {cause.format(label=labels[row])}")

    refuse_first(ends[:-1] > offsets[1:], "the record overlaps the next; the file or its index is damaged")
    is_image = sizes > 0
    if not is_image.any():
        raise UserError(f"{path} holds no images")
    labels[~is_image] = 0
    with np.errstate(invalid="ignore"):
        refuse_first(labels < 0, "label {label:g} is negative")
        refuse_first(labels != np.floor(labels), "label {label:g} is not a whole number")
        refuse_first(labels > recordio.MAX_EXACT_LABEL, "label {label:.0f} is above 2^24 and so not exact")
    order, distinct, class_ends = group_by_class(labels[is_image].astype(np.int32))
    rows = np.flatnonzero(is_image)[order]
    unlisted = len(content) - (ends - offsets).sum()
    note = f"{unlisted:,} bytes of {path.name} that its .idx does not list; remove that to use every record"
    return {
        "starts": starts[rows],
        "sizes": sizes[rows],
        "keys": keys[rows].astype(np.min_scalar_type(keys.max())),
        "labels": distinct.astype(np.int64),
        "class_ends": class_ends,
        "left_out": np.array([note] if unlisted > 0 else [], str),
    }


def _locate_images(
    path: Path, content: mmap.mmap, keys: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For each record: where its image starts, the image's size, its label, and where the record ends."""
    heads = np.zeros(len(offsets), _START)
    inside = offsets <= len(content) - _START.itemsize
    if inside.any():
        windows = sliding_window_view(np.frombuffer(content, np.uint8), _START.itemsize)
        heads[inside] = windows[offsets[inside]].view(_START)[:, 0]
    lengths = heads["word"].astype(np.int64)  # With any part flag set, this is above the limit.
    header_sizes = recordio.HEADER.size + 4 * heads["label_count"].astype(np.int64)
    starts = offsets + recordio.FRAME.size + header_sizes
    sizes = lengths - header_sizes
    labels = np.where(heads["label_count"] > 0, heads["listed_label"], heads["label"])
    ends = starts + sizes + -lengths % 4
    ordinary = (heads["magic"] == recordio.MAGIC) & (sizes >= 0) & (ends <= len(content))
    for row in np.flatnonzero(~ordinary | (lengths + recordio.FRAME.size > recordio.MAX_RECORD_BYTES)):
        try:
            payload, ends[row] = recordio.read_payload(content, int(offsets[row]))
            record = recordio.parse_payload(payload)
        except BadRecord as error:
            raise UserError(f"{path} key {keys[row]} (byte {offsets[row]}): {error}") from None
        starts[row] = offsets[row]
        labels[row] = record.label
        sizes[row] = (ends[row] - offsets[row]) | _SPLIT if record.image else 0
    return starts, sizes, labels, ends


def _read_idx(idx_file: Path) -> tuple[np.ndarray, np.ndarray]:
    """Keys and offsets, in the order of the records in the file."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # NumPy only warns of an empty file.
            table = np.loadtxt(idx_file, np.int64, encoding="utf-8-sig", ndmin=2)
    except (ValueError, Warning):
        table = np.empty((0, 0), np.int64)
    if table.shape[1] != 2 or table.min() < 0 or table.max() >= 2**62:
        pattern = re.compile(r"\s*[0-9]{1,18}\s+[0-9]{1,18}")
        line = next((number for number, text in read_lines(idx_file) if not pattern.fullmatch(text)), 1)
        raise UserError(
            f"{idx_file} line {line}: expected a key and an offset; remove the file to rebuild it"
        )
    order = np.argsort(table[:, 1], kind="stable")
    return table[order, 0], table[order, 1]


def _scan(path: Path, content: mmap.mmap) -> tuple[np.ndarray, np.ndarray]:
    """Keys and offsets without train.idx. Writers repeat the key as the record's id."""
    keys = array("Q")
    offsets = array("q")
    offset = 0
    with progress(None, f"Scanning {path.name}", "bytes", len(content)) as bar:
        while offset < len(content):
            offsets.append(offset)
            try:
                payload, offset = recordio.read_payload(content, offset)
                keys.append(recordio.parse_payload(payload).id)
            except BadRecord as error:
                after = f", after key {keys[-1]}" if keys else ""
                raise UserError(
                    f"{path} record {len(offsets)} (byte {offsets[-1]}{after}): {error}"
                ) from None
            if len(keys) % _CHUNK_RECORDS == 0:
                content.madvise(mmap.MADV_DONTNEED)
                bar.update(offset - bar.n)
    if not any(keys):
        return np.arange(len(keys)), np.asarray(offsets)
    return np.asarray(keys), np.asarray(offsets)
