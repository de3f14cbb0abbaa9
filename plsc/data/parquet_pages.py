"""The pages of a parquet column, which are the least that can be decompressed alone.

pyarrow reads no less than a row group, and that can be the whole file. So the pages' headers are read here,
and pyarrow does the rest.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow

# By the names in a file's metadata. An index stores the place in this list.
CODECS = ("UNCOMPRESSED", "SNAPPY", "GZIP", "BROTLI", "ZSTD", "LZ4")
MAX_PAGE_BYTES = 1 << 30

# From parquet.thrift: the fields of PageHeader, two of its types, and the fields of DataPageHeaderV2.
_TYPE, _SIZE, _STORED_SIZE, _HEADER_V2 = 1, 2, 3, 8
_DICTIONARY_PAGE = 2
_DEFINITION_BYTES, _REPETITION_BYTES, _IS_COMPRESSED = 5, 6, 7


@dataclass(frozen=True)
class Page:
    start: int
    stored_size: int
    size: int
    codec: int
    is_dictionary: bool = False

    def unpack(self, stored: bytes) -> memoryview:
        if not self.codec:
            return memoryview(stored)
        name = CODECS[self.codec].replace("LZ4", "LZ4_RAW")
        return memoryview(pyarrow.decompress(stored, self.size, name))


def pages_of(file: BinaryIO, chunk: Any) -> Iterator[Page]:
    """`chunk` is pyarrow's description of one column of one row group."""
    codec = CODECS.index(chunk.compression.removesuffix("_RAW"))
    start = min(filter(None, (chunk.data_page_offset, chunk.dictionary_page_offset)))
    end = start + chunk.total_compressed_size
    while start < end:
        file.seek(start)
        header = _struct(file)
        if not 0 <= min(sizes := (header[_SIZE], header[_STORED_SIZE])) <= max(sizes) <= MAX_PAGE_BYTES:
            raise ValueError(f"a page is above the limit of {MAX_PAGE_BYTES >> 30} GiB")
        more = header.get(_HEADER_V2, {})
        levels = more.get(_DEFINITION_BYTES, 0) + more.get(_REPETITION_BYTES, 0)  # never compressed
        first, start = file.tell() + levels, file.tell() + header[_STORED_SIZE]
        used = codec if more.get(_IS_COMPRESSED, True) else 0
        yield Page(first, start - first, header[_SIZE] - levels, used, header[_TYPE] == _DICTIONARY_PAGE)


def _struct(file: BinaryIO) -> dict[int, Any]:
    """A struct of Thrift's compact protocol, by field number. A page header holds no lists or maps."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := file.read(1)[0]:
        number, kind = number + (byte >> 4) if byte >> 4 else _signed(file), byte & 15
        if kind in (1, 2):
            fields[number] = kind == 1
        elif kind in (4, 5, 6):
            fields[number] = _signed(file)
        elif kind == 8:  # bytes, in the statistics
            file.seek(_unsigned(file), 1)
        elif kind == 12:
            fields[number] = _struct(file)
        else:
            raise ValueError("a page header is damaged")
    return fields


def _unsigned(file: BinaryIO) -> int:
    byte = file.read(1)[0]
    return byte if byte < 128 else byte - 128 + 128 * _unsigned(file)


def _signed(file: BinaryIO) -> int:
    zigzag = _unsigned(file)
    return (zigzag >> 1) ^ -(zigzag & 1)
