"""Parquet files with a column of images and one of labels, as Hugging Face's data sets have.

Parquet cannot give one image without decompressing many, so the images are copied into the cache once.
"""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

import pyarrow
import pyarrow.parquet

from plsc.data import index_cache
from plsc.data.dataset import Hints, StoredDataset
from plsc.data.formats.shards import ShardImages, build_index, cache_key, training_files
from plsc.data.images.sources import read_file
from plsc.data.labels import LabelReader, label_column
from plsc.errors import UserError

_ROWS_AT_ONCE = 64
_PATH = b"\0path\0"  # In the cache, it stands before the path of an image that is a file of its own.
# What no one means as a label, though it may be the only other column.
_NOT_LABELS = ("file_name", "filename", "path", "url", "key", "id", "__index_level_0__")


class ParquetImages(ShardImages):
    def read(self, index: int) -> bytes:
        start, size = (self._index[name].item(index) for name in ("start", "size"))
        content = read_file(getattr(self._index["images"], "filename", ""), start, size) if size else b""
        return read_file(os.fsdecode(content[len(_PATH) :])) if content.startswith(_PATH) else content


def open_parquet(root: Path, found: Sequence[Path], hints: Hints) -> StoredDataset:
    files, left_out = training_files(root, found)

    def build(folder: Path | None) -> index_cache.Arrays:
        assert folder
        with open(folder / "images.raw", "wb") as copies:
            labels = LabelReader()
            index = build_index(files, lambda file: _scan(root, file, hints, labels, copies), labels)
            copies.write(b"\0")  # An empty file cannot be mapped.
        return index

    index = index_cache.load_or_build(cache_key("parquet", root, hints), build, data=files, always=True)
    return StoredDataset.of_index(ParquetImages(files, index), root.name, index, left_out)


def _scan(
    root: Path, file: Path, hints: Hints, labels: LabelReader, copies: BinaryIO
) -> Iterator[tuple[str, int, int] | str]:
    folders = (part.partition("=") for part in file.relative_to(root).parts[:-1] if "=" in part)
    partitions = {unquote(name): unquote(value) for name, _, value in folders}
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20)
        image, label = _columns(file, table.schema_arrow, list(partitions), hints.label_column)
        names = None if hints.earlier_rules else _class_names(table.schema_arrow, label)
        labels.are_names |= names is not None
        wanted = [name for name in table.schema_arrow.names if name in (image, label, "status")]
        for batch in table.iter_batches(_ROWS_AT_ONCE, columns=wanted, use_threads=False):
            for row in batch.to_pylist():
                if "error_message" in table.schema_arrow.names and row.get("status", "success") != "success":
                    yield "sample(s) that img2dataset could not fetch"
                    continue
                value, content = (partitions | row)[label], _content(root, file, image, row[image])
                if names is not None and value not in range(len(names)):
                    raise UserError(f"{file}: a row has the label {value}, which marks a missing one")
                yield str(value if names is None else names[value]), copies.tell(), copies.write(content)
    except (OSError, pyarrow.ArrowException) as error:
        if getattr(error, "errno", None):  # the system's, such as a full disk
            raise
        raise UserError(f"{file} cannot be read as parquet: {str(error)[:200]}") from None


def _columns(file: Path, schema: Any, partitions: list[str], asked: str | None) -> tuple[str, str]:
    def holds_images(kind: Any) -> bool:
        has_bytes = pyarrow.types.is_struct(kind) and kind.get_field_index("bytes") >= 0
        return has_bytes or pyarrow.types.is_binary(kind) or pyarrow.types.is_large_binary(kind)

    binary = [field.name for field in schema if holds_images(field.type)]
    images = ["image"] if "image" in schema.names else binary
    if not images and "key" in schema.names and file.with_suffix("").is_dir():  # img2dataset's folders
        images = ["key"]
    if len(images) != 1:
        raise UserError(f"{file}: expected one column `image`, among {', '.join(schema.names)[:200]}")
    header = [*schema.names, *partitions]
    nested = [field.name for field in schema if pyarrow.types.is_nested(field.type)]
    others = [at for at, name in enumerate(header) if name not in (*images, *binary, *nested, "split")]
    label = label_column(asked, header, [at for at in others if asked or header[at] not in _NOT_LABELS])
    if label is None:
        choices = ", ".join(header[at] for at in others)[:200]
        raise UserError(f"{file}: give one of {choices} as --label_column")
    return images[0], header[label]


def _class_names(schema: Any, label: str) -> list[str] | None:
    """Those that Hugging Face's `datasets` records for a ClassLabel."""
    recorded = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return recorded.get("info", {}).get("features", {}).get(label, {}).get("names")


def _content(root: Path, file: Path, column: str, cell: Any) -> bytes:
    cell = (cell["bytes"] or cell.get("path")) if isinstance(cell, dict) else cell
    if not isinstance(cell, str):
        return cell or b""
    places = [root / cell, file.parent / cell, root.parent / cell]
    if column == "key":
        places = [file.with_suffix("") / f"{cell}.{kind}" for kind in ("jpg", "png", "webp")]
    if path := next(filter(os.path.isfile, places), None):
        return _PATH + os.fsencode(path)
    raise UserError(f"{file} holds paths in place of its images, and {places[0]} does not exist")
