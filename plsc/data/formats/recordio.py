"""MXNet's RecordIO framing and image payload.

A frame is the magic number, a word holding a 3-bit part flag and a 29-bit length, the data, and padding to
four bytes. A payload that contains the magic number at an aligned place is split there into several frames.
"""

import struct
from collections.abc import Sequence
from mmap import mmap
from typing import NamedTuple

from plsc.data.images.decoding import MAX_IMAGE_BYTES

MAGIC = 0xCED7230A
LENGTH_BITS = 29
LENGTH_MASK = (1 << LENGTH_BITS) - 1
MAX_EXACT_LABEL = 1 << 24  # Labels are float32.
MAX_RECORD_BYTES = MAX_IMAGE_BYTES + 1024

FRAME = struct.Struct("<II")
HEADER = struct.Struct("<IfQQ")  # Label count (0 for one label in place), label, id, second id.
_MAGIC_BYTES = struct.pack("<I", MAGIC)
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)


class BadRecord(ValueError):
    """Its message gives only the cause. The caller adds the file and the key."""


class Record(NamedTuple):
    id: int
    label: float
    image: bytes  # Empty in the records that hold metadata.


def read_payload(content: bytes | mmap, offset: int) -> tuple[bytes, int]:
    """The payload of the record at `offset`, and the offset after it."""
    parts: list[bytes] = []
    start = offset
    while True:
        if offset + FRAME.size > len(content):
            raise BadRecord("the file ends before the record does; it was cut short")
        magic, word = FRAME.unpack_from(content, offset)
        flag = word >> LENGTH_BITS
        length = word & LENGTH_MASK
        if magic != MAGIC or flag not in ((_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)):
            raise BadRecord("no record starts here; the file is damaged or its index belongs to another")
        offset += FRAME.size
        if offset + length - start > MAX_RECORD_BYTES:
            raise BadRecord(f"the record is above the limit of {MAX_IMAGE_BYTES >> 20} MiB")
        if offset + length > len(content):
            raise BadRecord("the file ends before the record does; it was cut short")
        parts.append(content[offset : offset + length])
        offset += length + -length % 4
        if flag in (_WHOLE, _LAST):
            return _MAGIC_BYTES.join(parts), offset


def parse_payload(payload: bytes) -> Record:
    if len(payload) < HEADER.size:
        raise BadRecord("the record is too short to hold a label")
    label_count, label, record_id, _ = HEADER.unpack_from(payload)
    image_start = HEADER.size + 4 * label_count
    if image_start > len(payload):
        raise BadRecord(f"the record is too short for the {label_count} labels that it announces")
    if label_count:
        (label,) = struct.unpack_from("<f", payload, HEADER.size)
    return Record(record_id, label, payload[image_start:])


def image_payload(key: int, label: int, image: bytes) -> bytes:
    if not 0 <= label <= MAX_EXACT_LABEL:
        raise BadRecord(f"RecordIO cannot store label {label:,}: its labels end at {MAX_EXACT_LABEL:,}")
    return HEADER.pack(0, label, key, 0) + image


def metadata_payload(key: int, bounds: Sequence[int]) -> bytes:
    # Above 2^24 a bound is rounded down, so that a reader that trusts it never runs past the images.
    spare_bits = [max(bound.bit_length() - 24, 0) for bound in bounds]
    stored = [bound >> bits << bits for bound, bits in zip(bounds, spare_bits, strict=True)]
    return HEADER.pack(len(bounds), 0, key, 0) + struct.pack(f"<{len(bounds)}f", *stored)


def frame(payload: bytes) -> bytes:
    """The bytes that stand for `payload` in a file."""
    parts = []
    start = 0
    found = payload.find(_MAGIC_BYTES)
    while found >= 0:
        if found % 4 == 0:
            parts.append(payload[start:found])
            start = found + 4
        found = payload.find(_MAGIC_BYTES, found + 1)
    parts.append(payload[start:])
    flags = [_WHOLE] if len(parts) == 1 else [_FIRST, *[_MIDDLE] * (len(parts) - 2), _LAST]
    return b"".join(
        FRAME.pack(MAGIC, flag << LENGTH_BITS | len(part)) + part + bytes(-len(part) % 4)
        for flag, part in zip(flags, parts, strict=True)
    )
