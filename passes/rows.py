"""Ops that read and write some rows of a table. On axis 1 a "row" is a column."""

from __future__ import annotations

from collections.abc import Callable

import paddle

from passes import ir
from passes.ir import Value, ops
from passes.table import Lookup

_MERGED = "merges_repeats"


def flat_index(index: Value) -> Value:
    return index if index.ndim == 1 else paddle.flatten(index)


def length(index: Value) -> Value | int:
    return index.shape[0] if index.shape[0] >= 0 else paddle.shape(index)[0]


def without_padding(rows: Value, index: Value, padding: int) -> Value:
    """Not a product: a NaN in the gradient of a padded place must go too."""
    is_padding = ops.equal(index, paddle.full([1], padding, index.dtype))
    return ops.masked_fill(rows, paddle.unsqueeze(is_padding, 1), paddle.zeros([], rows.dtype))


def merge_repeats(index: Value, rows: Value, axis: int, num_rows: int) -> tuple[Value, Value]:
    """Each index once and not negative, with the sum of its rows."""
    index = ops.remainder(ir.cast(index, paddle.int64), paddle.full([1], num_rows, "int64"))
    distinct = paddle.unique(index)
    distinct.set_type(index.type())  # Paddle declares it float32, and would pick kernels by that
    ir.set_shape(distinct, [-1])
    distinct.get_defining_op().set_bool_attr(_MERGED, True)
    shape = list(rows.shape)
    shape[axis] = length(distinct)
    wide = paddle.float64 if rows.dtype == paddle.float64 else paddle.float32
    zeros, places = paddle.zeros(shape, wide), paddle.searchsorted(distinct, index)
    return distinct, ir.cast(ops.index_add_(zeros, places, ir.cast(rows, wide), axis), rows.dtype)


def is_merged(index: Value) -> bool:
    return index.get_defining_op().has_attr(_MERGED)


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


def reroute(lookup: Lookup, fetch: Callable[[Value], Value]) -> None:
    """Make `lookup` give `fetch(flat index)`, and leave the table alone.

    The op stays, picking each of the given rows in turn, because callers hold its result and may fetch it.
    That also makes the result a copy, so the rows read may later be updated in place.
    """
    source, casts, padding = lookup.source, [], lookup.padding_index
    while ir.producer(source) == "cast":
        casts.append(source.get_defining_op())
        source = casts[-1].operand_source(0)
    with ir.inserting_before(lookup.op):
        index = flat_index(lookup.index)
        rows = fetch(index)
        if padding is not None:
            rows = without_padding(rows, index, padding)
        for dtype in [source.dtype, *(cast.result(0).dtype for cast in reversed(casts))]:
            rows = ir.cast(rows, dtype)
        places = paddle.arange(length(index), dtype="int64")
        if lookup.index.ndim != 1:
            places = paddle.reshape(places, paddle.shape(lookup.index) if lookup.index.ndim else [])
        lookup.op.operand(lookup.table_slot).set_source(rows)
        lookup.op.operand(lookup.index_slot).set_source(places)
        if padding is not None:
            # Places are not ids, so none of them pads. No setter makes an int64 attribute; copy one.
            unpadded = ops.embedding(places, rows, -1, False).get_defining_op()
            lookup.op.copy_attrs_from(unpadded)
            ir.erase([unpadded])
    if casts and casts[0].result(0).use_empty():
        ir.erase(casts[:1])
