"""A step's indices without their repeats, and the sum of the gradients of each.

Paddle's `unique` and `index_add` would take several times as long as these ops.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import paddle

from passes import ir
from passes.ir import Program, Value, ops

_ROLE = "merges_repeats"


@dataclass(frozen=True)
class Merge:
    indices: Sequence[Value]  # of any shape
    parts: Sequence[Value]  # each of `indices`, flattened
    distinct: Value  # ascending, and not negative
    places: Value  # for each element of `indices`, its position in `distinct`

    @classmethod
    def build(cls, label: str, indices: Sequence[Value], num_rows: int, wraps: bool) -> Merge:
        """With `wraps`, a negative index counts from the end. One out of range stays out of range."""

        def marked(value: Value, role: str) -> Value:
            value.get_defining_op().set_str_attr(_ROLE, f"{role} of {label}")
            return value

        def integer(number: int) -> Value:
            return paddle.full([1], number, "int64")

        parts = [marked(ops.flatten(each, 0, -1), "part") for each in indices]
        wide = [ir.cast(part, paddle.int64) for part in parts]
        index = paddle.concat(wide) if len(wide) > 1 else wide[0]
        wrapped = paddle.full_like(index, num_rows)
        if wraps:
            wrapped = paddle.where(index < integer(-num_rows), wrapped, index + wrapped)
        ordered, order = ops.argsort(paddle.where(index < integer(0), wrapped, index), 0, False, False)
        is_new = ordered != paddle.concat([integer(-1), ordered])[:-1]
        counts = paddle.cumsum(is_new.astype("int64")) - integer(1)
        distinct = marked(ops.masked_select(ordered, is_new), "distinct")
        places = marked(ops.scatter(paddle.zeros_like(counts), order, counts, True), "places")
        return cls(indices, parts, distinct, places)

    @classmethod
    def find(cls, program: Program, label: str) -> Merge | None:
        marked = [op for op in program.global_block().ops if op.has_attr(_ROLE)]

        def with_role(role: str) -> list[ir.Operation]:
            return [op for op in marked if op.attrs()[_ROLE] == f"{role} of {label}"]

        parts = with_role("part")
        distinct = with_role("distinct")
        places = with_role("places")
        if len(distinct) != 1 or len(places) != 1:
            return None
        indices = [op.operand_source(0) for op in parts]
        flat = [op.result(0) for op in parts]
        return cls(indices, flat, distinct[0].result(0), places[0].result(0))

    def summed(self, rows: Value, axis: int) -> Value:
        """`rows` has one row for each of `places`; the result has one for each of `distinct`."""
        shape = list(rows.shape)
        shape[axis] = paddle.shape(self.distinct)[0]
        wide = paddle.float64 if rows.dtype == paddle.float64 else paddle.float32
        if axis:
            total = ops.index_add_(paddle.zeros(shape, wide), self.places, ir.cast(rows, wide), axis)
        else:
            total = ops.scatter(paddle.zeros(shape, wide), self.places, ir.cast(rows, wide), False)
        return ir.cast(total, rows.dtype)

    def places_of_each(self) -> list[Value]:
        if len(self.indices) == 1:
            return [self.places]
        return paddle.split(self.places, [ir.known_size(part) or ops.shape64(part) for part in self.parts])


def is_merged(index: Value) -> bool:
    op = index.get_defining_op()
    return op.has_attr(_ROLE) and op.attrs()[_ROLE].startswith("distinct")
