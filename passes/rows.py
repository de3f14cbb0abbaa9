"""Ops that read and write some rows of a table. On axis 1 a "row" is a column."""

from __future__ import annotations

import paddle

from passes import ir
from passes.ir import Value, ops


def flat_index(index: Value) -> Value:
    return index if index.ndim == 1 else paddle.flatten(index)


def length(index: Value) -> Value | int:
    return index.shape[0] if index.shape[0] >= 0 else paddle.shape(index)[0]


def without_padding(rows: Value, index: Value, padding: int) -> Value:
    """Set the padding rows to zero. Multiplying by a mask would leave their NaNs."""
    is_padding = ops.equal(index, paddle.full([1], padding, index.dtype))
    return ops.masked_fill(rows, paddle.unsqueeze(is_padding, 1), paddle.zeros([], rows.dtype))


def read(table: Value, index: Value, axis: int) -> Value:
    # On axis 1, gather gives the result of an empty index the wrong shape.
    return ops.gather(table, index, 0) if axis == 0 else ops.index_select(table, index, 1)


def write(table: Value, index: Value, rows: Value, axis: int) -> None:
    """`table[index] = rows` along `axis`, in place."""
    rows = ir.cast(rows, table.dtype)
    if axis == 0:
        ops.scatter_(table, index, rows, True)
    else:
        columns = paddle.tile(paddle.unsqueeze(index, 0), [table.shape[0], 1])
        ops.put_along_axis_(table, columns, rows, 1, "assign", True)
