"""Dense momentum's result at the cost of the rows looked up.

    before: gather(table) ... sparse_momentum(table, rows, velocity, index)      visits the whole table
    after:  gather(table, velocity) -> catch up ... momentum_ -> scatter_(table, velocity), history

A row without a gradient still decays and coasts, but linearly, so that can wait until the row is next read
(see `history`). The forward half writes nothing; every write stands where the old update stood.
"""

from __future__ import annotations

import functools

import paddle

from passes import catching_up, ir, rows
from passes.errors import PassError
from passes.history import History
from passes.ir import Program, Value
from passes.lazy_table import CurrentRows, LazyTable
from passes.report import Report
from passes.row_gradient import regulariser
from passes.row_update import MomentumUpdate
from passes.runner import already_done, check_startup, run_pass
from passes.table import Lookup, Table

NAME = "lazy_momentum_pass"


def lazy_momentum_pass(
    program: Program, weight_name: str, startup_program: Program, *, unique_indices: bool = False
) -> Report:
    """After `gather_optimization_pass`: work on the rows looked up only. The numbers do not change.

    The stored table then lags behind. Call `catch_up` before anything but this program reads it.
    """
    rewrite = functools.partial(_rewrite, unique_indices=unique_indices)
    report = run_pass(NAME, rewrite, program, weight_name, startup_program)
    if report.added:
        catching_up.start_history(ir.variables(program), report.subject, paddle.static.global_scope())
    return report


def _rewrite(table: Table, startup: Program, unique_indices: bool) -> str | None:
    if note := already_done(table, NAME):
        return note
    check_startup(NAME, table, startup)
    update = MomentumUpdate.take(table, unique_indices)
    index, axis = update.gradient.index, update.gradient.axis
    lookups = table.lookups()
    _refuse_stale_readers(update, lookups)
    history = History.create(table.program, startup, table.name, table.value.shape[axis])
    lazy = LazyTable(update.weights, update.velocity, history, axis)

    order = ir.positions(table.program)
    reusable: list[CurrentRows] = []
    for lookup in lookups:
        is_updated = lookup.index.is_same(index) and order[lookup.op.id()] < order[update.op.id()]

        def read(looked_up: Value, is_updated: bool = is_updated) -> Value:
            current = CurrentRows(lazy, looked_up)
            if is_updated:
                reusable.append(current)
            return current.weights

        rows.reroute(lookup, read)

    with ir.inserting_before(update.op):
        lazy.refresh(history.sweep_rows())
        current = reusable[0] if reusable else CurrentRows(lazy, index)
        update.apply(current.weights, current.take_velocity())
        history.advance(update.lr, update.mu, update.l2, update.nesterov, update.keep)
        history.mark_current(index)
    update.finish(startup)
    table.set_mark(NAME)
    return "call passes.catch_up before reading or saving the table"


def _refuse_stale_readers(update: MomentumUpdate, lookups: list[Lookup]) -> None:
    table = update.table
    for lookup in lookups:
        if lookup.axis != update.gradient.axis:
            raise PassError(f"{table.name} is looked up along both of its axes")
        if lookup.op.get_parent_block().parent_op != update.op.get_parent_block().parent_op:
            raise PassError(f"{lookup.op.name()} reads {table.name} inside control flow")
    known = [update.op, update.decay, *(lookup.op for lookup in lookups)]
    known.append(regulariser(table, update.op))
    known_ids = {op.id() for op in known if op is not None}
    readers = [(table.name, op) for op in table.readers()]
    for variable in (update.weights, ir.operand(update.op, "velocity")):
        if variable is not None and not variable.is_same(table.value):
            readers += [(variable.name, op) for op in ir.users(variable)]
    for name, op in readers:
        if op.id() not in known_ids and ir.kind(op) not in ("shape", "shape64"):
            raise PassError(f"{op.name()} reads all of {name}, and would see rows that are out of date")
