"""The centres' initial values in built-in ops, from the seed and the class, as `initial_value` in C++."""

import math
from typing import Any

import paddle

from passes import ir
from passes.ir import Value
from plsc.distributed import hashing
from plsc.distributed.hashing import integer

# Uniform with a standard deviation of 0.01, from a signed 64-bit number.
_UNIT = 0.01 * math.sqrt(3) / 2**63
_BLOCK_ELEMENTS = 1 << 22
_MOST_BLOCKS = 256


def start_key(seed: int) -> int:
    return hashing.stream(seed, hashing.Purpose.START_VALUES)


def start_values(classes: range, width: int, seed: int, dtype: Any) -> Value:
    """The table, filled a block at a time so that no temporary is as large."""

    def odd_hashes(numbers: Value) -> Value:
        return paddle.bitwise_or(hashing.hashed(integer(start_key(seed)), numbers), integer(1))

    columns = odd_hashes(paddle.arange(width, dtype="int64") * integer(2))
    rows = paddle.arange(len(classes), dtype="int64")
    row_hashes = odd_hashes((rows + integer(classes.start)) * integer(2) + integer(1)).unsqueeze(1)
    table = paddle.full([len(classes), width], 0, dtype)
    size = max(_BLOCK_ELEMENTS // width, math.ceil(len(classes) / _MOST_BLOCKS), 1)
    for start in range(0, len(classes), size):
        block = (row_hashes[start : start + size] * columns).astype("float32") * _UNIT
        ir.put_rows(table, rows[start : start + size], ir.cast(block, dtype))
    return table
