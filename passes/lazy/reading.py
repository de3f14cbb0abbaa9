"""Letting another program, such as one for evaluation, read a lazily updated table.

before: gather(table, ids)                              sees rows that are out of date
after:  gather(table, state, history)    -> catch up    writes nothing
"""

from __future__ import annotations

import paddle

from passes import ir, rows
from passes.ir import Program, Value
from passes.lazy.table import CurrentRows, LazyRows, LazyTable, knows_history
from passes.matching.rerouting import reroute
from passes.matching.table import Lookup


def read_current_rows(reader: Program, lazy: LazyTable) -> None:
    """Rewrite `reader`, which was cloned or built apart from the program that `lazy` belongs to."""
    stale = ir.variables(reader).get(lazy.name)
    if stale is None:
        return
    users = [op for op in ir.users(stale) if not knows_history(op)]
    table = LazyRows(lazy, reader)

    def current(index: Value) -> Value:
        return CurrentRows(table, index).weights

    for op in users:
        lookup = Lookup.match(op)
        if not (lookup and lookup.source.is_same(stale) and lookup.axis == lazy.axis):
            with ir.inserting_before(op):
                whole = rows.read(stale, paddle.arange(stale.shape[lazy.axis], dtype="int64"), lazy.axis)
            for slot in op.operands():
                if slot.source().is_same(stale):
                    slot.set_source(whole)
            lookup = Lookup(whole.get_defining_op(), 0, 1)
        reroute(lookup, lazy.name, current)
    if not table.tables[0].is_same(stale):
        ir.erase([stale.get_defining_op()])
    lazy.vouch_for(reader)
