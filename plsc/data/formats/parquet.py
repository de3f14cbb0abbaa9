"""Parquet files with a column of images and one of labels, as Hugging Face's data sets have.

Parquet cannot give one image without decompressing many, so the images are copied into the cache once.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

import pyarrow
import pyarrow.parquet

from plsc.data import index_cache
from plsc.data.columns import Columns
from plsc.data.dataset import StoredDataset
from plsc.data.formats.shards import Sample, ShardImages, Shards
from plsc.data.hints import PATH_COLUMN, Hints
from plsc.data.images.sources import read_file
from plsc.errors import UserError

_ROWS_AT_ONCE = 64
_PATH = b"\0path\0"  # In the cache, it stands before the path of an image that is a file of its own.
_DOWNLOAD_NOTES = ("status", "error_message")


class ParquetImages(ShardImages):
    def __init__(self, files: Sequence[Path], index: index_cache.Arrays) -> None:
        super().__init__(files, index)
        self._copies = getattr(index["images"], "filename", "")  # A worker gets the array without its name.

    def read(self, index: int) -> bytes:
        start, size = (self._index[name].item(index) for name in ("start", "size"))
        content = read_file(self._copies, start, size) if size else b""
        return read_file(os.fsdecode(content[len(_PATH) :])) if content.startswith(_PATH) else content


def open_parquet(root: Path, found: Sequence[Path], hints: Hints) -> StoredDataset:
    shards = Shards(root, found, hints)

    def build(folder: Path | None) -> index_cache.Arrays:
        assert folder
        with open(folder / "images.raw", "wb") as copies:
            scanner = _Scanner(root, hints, copies)
            index = shards.index(scanner.scan, lambda: scanner.has_class_names)
            copies.write(b"\0")  # An empty file cannot be mapped.
        return index

    index = index_cache.load_or_build(f"parquet {shards.key}", build, data=shards.files, always=True)
    return StoredDataset.of_index(ParquetImages(shards.files, index), root.name, index)


class _Scanner:
    def __init__(self, root: Path, hints: Hints, copies: BinaryIO) -> None:
        self._root = root
        self._hints = hints
        self._copies = copies
        self._first_header: list[str] = []
        self.has_class_names = False

    def scan(self, file: Path) -> Iterator[Sample | str]:
        with reading(file):
            yield from self._samples(file, pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20))

    def _samples(self, file: Path, table: Any) -> Iterator[Sample | str]:
        schema = table.schema_arrow
        folders = (part.partition("=") for part in file.relative_to(self._root).parts[:-1] if "=" in part)
        partitions = {unquote(name): unquote(value) for name, _, value in folders}
        header = [*schema.names, *partitions]
        self._first_header = self._first_header or header
        if sorted(header) != sorted(self._first_header):
            raise UserError(f"{file} has other columns than the file before it: {', '.join(header)[:200]}")
        image = image_column(file, schema)
        columns = self._columns(file, schema, header, image)
        names = {at: self._class_names(schema, header[at]) for at in columns.used}
        self.has_class_names |= any(own is not None for at, own in names.items() if at == columns.label)
        is_of_img2dataset = set(_DOWNLOAD_NOTES) <= set(header)
        wanted = {image, "status", *(header[at] for at in columns.used)}
        read = [name for name in schema.names if name in wanted]
        for batch in table.iter_batches(_ROWS_AT_ONCE, columns=read, use_threads=False):
            for row in batch.to_pylist():
                if is_of_img2dataset and row["status"] != "success":
                    yield "sample(s) that img2dataset could not fetch"
                    continue
                cells = [""] * len(header)
                for at, own in names.items():
                    cells[at] = _text((partitions | row)[header[at]], own)
                content = self._content(file, image, row[image])
                start = self._copies.tell()
                yield Sample(_name(row[image]), columns, cells, start, self._copies.write(content))

    def _columns(self, file: Path, schema: Any, header: list[str], image: str) -> Columns:
        unusable = [field.name for field in schema if _is_nested_or_binary(field.type)]
        if set(_DOWNLOAD_NOTES) <= set(header):
            unusable += _DOWNLOAD_NOTES
        others = [at for at, name in enumerate(header) if name not in (image, *unusable)]
        columns = Columns(str(file), header, others, self._hints)
        if columns.label is None and self._hints.label_column != PATH_COLUMN:
            raise UserError(f"{file} has no column of labels, among {', '.join(header)[:200]}")
        return columns

    def _class_names(self, schema: Any, column: str) -> list[str] | None:
        """The names that Hugging Face's `datasets` records for a ClassLabel."""
        recorded = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        names = recorded.get("info", {}).get("features", {}).get(column, {}).get("names")
        return None if self._hints.literal_labels else names

    def _content(self, file: Path, column: str, cell: Any) -> bytes:
        cell = image_in(cell)
        if not isinstance(cell, str):
            return cell
        places = [self._root / cell, file.parent / cell]
        if not self._hints.asks:
            places.append(self._root.parent / cell)
        if column == "key":
            places = [file.with_suffix("") / f"{cell}.{kind}" for kind in ("jpg", "png", "webp")]
        for path in places:
            if os.path.isfile(path):
                return _PATH + os.fsencode(path)
        raise UserError(f"{file} holds paths in place of its images, and {places[0]} does not exist")


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pyarrow.ArrowException) as error:
        if getattr(error, "errno", None):  # The error is the system's, such as a full disk.
            raise
        raise UserError(f"{file} cannot be read as {file.suffix[1:]}: {str(error)[:200]}") from None


def image_column(file: Path, schema: Any) -> str:
    def holds_images(kind: Any) -> bool:
        has_bytes = pyarrow.types.is_struct(kind) and kind.get_field_index("bytes") >= 0
        return has_bytes or _is_binary(kind)

    if "image" in schema.names:
        return "image"
    images = [each.name for each in schema if holds_images(each.type)]
    if not images and "key" in schema.names and file.with_suffix("").is_dir():  # img2dataset's folders
        images = ["key"]
    if len(images) != 1:
        raise UserError(f"{file}: expected one column `image`, among {', '.join(schema.names)[:200]}")
    return images[0]


def image_in(cell: Any) -> bytes | str:
    """The encoded image, or its path."""
    if isinstance(cell, dict):
        cell = cell["bytes"] or cell.get("path")
    return cell or b""


def _name(cell: Any) -> str:
    name = cell.get("path") if isinstance(cell, dict) else cell
    return name if isinstance(name, str) else ""


def _text(value: Any, names: list[str] | None) -> str:
    """A ClassLabel outside its names is a missing one."""
    if names is not None:
        return names[value] if value in range(len(names)) else ""
    return "" if value is None else str(value)


def _is_binary(kind: Any) -> bool:
    return bool(pyarrow.types.is_binary(kind) or pyarrow.types.is_large_binary(kind))


def _is_nested_or_binary(kind: Any) -> bool:
    return bool(pyarrow.types.is_nested(kind)) or _is_binary(kind)
