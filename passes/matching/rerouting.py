"""Making a lookup pick from rows that were read for it, and putting it back on its table.

    before: lookup(table, index)
    after:  lookup(rows, places)

The op stays, because callers hold its result and may fetch it. That also makes the result a copy, so the rows
may later be updated in place.
"""

from __future__ import annotations

import json
from collections.abc import Callable

import paddle

from passes import ir, rows
from passes.ir import Program, Value, ops
from passes.matching.table import Lookup

_ORIGIN = "rerouted_from"


class Rows:
    """The rows `index` of the table `name`, in the forms that its lookups want."""

    def __init__(self, name: str, index: Value, values: Value) -> None:
        self._name = name
        self._index = index
        self._values = values
        self._padded: dict[int | None, Value] = {None: values}

    def serve(self, lookup: Lookup, places: Value) -> None:
        """Make `lookup` pick these rows at the flat positions `places`. Call it in program order."""
        source = lookup.source
        casts = []
        padding = lookup.padding_index
        index = lookup.index
        while ir.producer(source) == "cast":
            casts.append(source.get_defining_op())
            source = casts[-1].operand_source(0)
        with ir.inserting_before(lookup.op):
            if padding is not None and padding not in self._padded:
                self._padded[padding] = rows.without_padding(self._values, self._index, padding)
            values = self._padded[padding]
            for dtype in [source.dtype, *(cast.result(0).dtype for cast in reversed(casts))]:
                values = ir.cast(values, dtype)
            # Either way the second operand comes from the index, where `restore` looks for it.
            if index.ndim:
                places = ops.reshape(places, ops.shape64(index))
            else:
                places = ops.add(ir.cast(paddle.reshape(places, []), index.dtype), paddle.zeros_like(index))
            lookup.op.operand(lookup.table_slot).set_source(values)
            lookup.op.operand(lookup.index_slot).set_source(places)
            if padding is not None:
                # Places are not ids, so none of them pads. No setter makes an int64 attribute; copy one.
                unpadded = ops.embedding(places, values, -1, False).get_defining_op()
                lookup.op.copy_attrs_from(unpadded)
                ir.erase([unpadded])
        lookup.op.set_str_attr(_ORIGIN, json.dumps([self._name, padding]))
        if casts and casts[0].result(0).use_empty():
            ir.erase([casts[0]])


def reroute(lookup: Lookup, name: str, fetch: Callable[[Value], Value]) -> None:
    """Make `lookup` give `fetch(flat index)`, and leave the table `name` alone."""
    with ir.inserting_before(lookup.op):
        index = rows.flat_index(lookup.index)
        found = Rows(name, index, fetch(index))
        places = paddle.arange(rows.length(index), dtype="int64")
    found.serve(lookup, places)


def restore(program: Program) -> None:
    """Let every rerouted lookup read its table as it is stored, by its own index alone."""
    variables = ir.variables(program)
    for op in program.global_block().ops:
        if op.has_attr(_ORIGIN) and (lookup := Lookup.match(op)):
            name, padding = json.loads(op.attrs()[_ORIGIN])
            index = lookup.index.get_defining_op().operand_source(1).get_defining_op().operand_source(0)
            with ir.inserting_before(op):
                table = ir.cast(variables[name], lookup.source.dtype)
                if padding is not None:
                    op.copy_attrs_from(ops.embedding(index, table, padding, False).get_defining_op())
            op.operand(lookup.table_slot).set_source(table)
            op.operand(lookup.index_slot).set_source(index)
