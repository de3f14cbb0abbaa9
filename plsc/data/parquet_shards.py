"""Parquet files with a column of encoded images and one of labels, as Hugging Face's data sets have."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow
import pyarrow.parquet

from plsc.data.columns import named_column
from plsc.data.dataset import StoredDataset
from plsc.data.decoding import BrokenImage
from plsc.data.parquet_pages import Page, pages_of
from plsc.data.shards import ShardImages, open_shards
from plsc.errors import UserError

_ROWS_AT_ONCE = 64

Place = tuple[int, ...]


class ParquetImages(ShardImages):
    """In a compressed page, `start` counts from the page's own start. Otherwise it is a place in the file."""

    FIELDS = (*ShardImages.FIELDS, "page_start", "page_stored_size", "page_size", "codec")

    def _bytes(self, index: int, start: int, size: int) -> bytes:
        page = Page(*(self._index[name].item(index) for name in self.FIELDS[2:]))
        if not page.codec:
            return super()._bytes(index, start, size)
        try:
            return page.unpack(super()._bytes(index, page.start, page.stored_size))[
                start : start + size
            ].tobytes()
        except (OSError, pyarrow.ArrowException) as error:
            raise BrokenImage(f"its page is damaged ({error})") from None


def open_parquet(root: Path, files: Sequence[Path], label_column: str | None) -> StoredDataset:
    return open_shards(root, files, ParquetImages, lambda file: _scan(file, label_column), label_column)


def _scan(file: Path, label_column: str | None) -> Iterator[tuple[str, Place]]:
    with open(file, "rb") as raw:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20)
            image, label = _columns(file, table.schema, label_column)
            paths = [table.schema.column(number).path for number in (image, label)]
            for group in range(table.num_row_groups):
                finder = _Finder(raw, table.metadata.row_group(group).column(image))
                for batch in table.iter_batches(_ROWS_AT_ONCE, [group], paths, use_threads=False):
                    rows = pyarrow.Table.from_batches([batch]).flatten()
                    for encoded, value in zip(*(rows[path].to_pylist() for path in paths), strict=True):
                        yield str(value), finder.place(encoded or b"")
        except UserError:
            raise
        except (OSError, ValueError, LookupError, RecursionError, pyarrow.ArrowException) as error:
            raise UserError(f"{file} cannot be read as parquet: {str(error)[:200]}") from None


def _columns(file: Path, schema: Any, label_column: str | None) -> tuple[int, int]:
    columns = [schema.column(number) for number in range(len(schema))]
    paths = [column.path for column in columns]
    binary = [
        number
        for number, column in enumerate(columns)
        if (column.physical_type, column.logical_type.type, column.max_repetition_level)
        == ("BYTE_ARRAY", "NONE", 0)
    ]
    images = [number for number in binary if paths[number] in ("image", "image.bytes")] or binary
    if len(images) != 1:
        raise UserError(
            f"{file}: expected one column `image` of encoded images, among {', '.join(paths)[:200]}"
        )
    others = [number for number, path in enumerate(paths) if "." not in path and number not in binary]
    label = named_column(label_column, paths, others)
    if label is None:
        raise UserError(
            f"{file}: give one of {', '.join(paths[each] for each in others)[:200]} as label_column"
        )
    return images[0], label


class _Finder:
    """Looks for each of a column's values, in their order, in the pages that they came from."""

    def __init__(self, file: BinaryIO, chunk: Any) -> None:
        self._file, self._pages = file, pages_of(file, chunk)
        self._dictionary: dict[bytes, Place] = {}
        self._content, self._searched = b"", 0

    def place(self, value: bytes) -> Place:
        if not value:
            return (0,) * len(ParquetImages.FIELDS)
        while value not in self._dictionary:
            if (start := self._content.find(value, self._searched)) >= 0:
                self._searched = start + len(value)
                return self._place(start, len(value))
            self._turn_page()
        return self._dictionary[value]

    def _turn_page(self) -> None:
        page = next(self._pages, None)
        if page is None:
            raise ValueError("its images are stored as differences; write it without DELTA_BYTE_ARRAY")
        self._file.seek(page.start)
        self._page, self._content, self._searched = (
            page,
            page.unpack(self._file.read(page.stored_size)).tobytes(),
            0,
        )
        while page.is_dictionary and (start := self._searched + 4) <= len(self._content):
            self._searched = start + int.from_bytes(self._content[start - 4 : start], "little")
            self._dictionary[self._content[start : self._searched]] = self._place(
                start, self._searched - start
            )

    def _place(self, start: int, size: int) -> Place:
        page = self._page
        if not page.codec:
            return page.start + start, size, 0, 0, 0, 0
        return start, size, page.start, page.stored_size, page.size, page.codec
