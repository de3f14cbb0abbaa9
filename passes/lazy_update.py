"""The dense update's result at the cost of the rows looked up.

    before: gather(table) ... optimizer(table, gradient, state)                   visits the whole table
    after:  gather(table, state) -> catch up ... optimizer(rows) -> scatter_(table, state), history

A row without a gradient still decays and coasts, but that can wait until the row is next read (see
`history`). The forward half writes nothing; every write stands where the old update stood.
"""

from __future__ import annotations

import functools

import paddle

from passes import catching_up, guards, ir
from passes.adaptive_update import AdaptiveUpdate
from passes.errors import PassError
from passes.history import History
from passes.ir import Program, Value
from passes.lazy_table import CurrentRows, LazyTable
from passes.merging import Merge
from passes.report import Report
from passes.rerouting import Rows, reroute
from passes.row_gradient import regulariser
from passes.row_update import MomentumUpdate, skip_table_casts
from passes.runner import already_done, check_startup, run_pass
from passes.table import Lookup, Table

MOMENTUM, ADAPTIVE = "lazy_momentum_pass", "lazy_adaptive_pass"


def lazy_momentum_pass(
    program: Program, weight_name: str, startup_program: Program, *, unique_indices: bool = False
) -> Report:
    """After `gather_optimization_pass`: work on the rows looked up only. The numbers do not change.

    The stored table then lags behind. Call `catch_up` before you read it from the scope.
    """
    return run_lazy_pass(MOMENTUM, program, weight_name, startup_program, unique_indices)


def run_lazy_pass(name: str, program: Program, weight_name: str, startup: Program, unique: bool) -> Report:
    """`ADAPTIVE` takes Adam, AdamW and Adagrad, and needs no other pass before it."""
    report = run_pass(name, functools.partial(_rewrite, name, unique), program, weight_name, startup)
    if report.added and (lazy := LazyTable.find(ir.variables(program), report.subject)):
        # Another program may have left the table lagging under a history of the same name.
        guards.catch_up_variables([report.subject], paddle.static.global_scope())
        catching_up.start_history(lazy, paddle.static.global_scope())
        guards.watch(program, startup)
    return report


def _rewrite(name: str, unique_indices: bool, table: Table, startup: Program) -> str | None:
    if note := already_done(table, name):
        return note
    check_startup(name, table, startup)
    update = (MomentumUpdate if name == MOMENTUM else AdaptiveUpdate).take(table, unique_indices)
    index, axis = update.gradient.index, update.gradient.axis
    if not update.history_width:
        with ir.inserting_before(update.op):
            update.apply(update.read())
        skip_table_casts(table)
        table.set_mark("rows")
        return None
    lookups = table.lookups()
    _refuse_stale_readers(update, lookups)
    history = History.create(
        table.program, startup, table.name, table.value.shape[axis], update.history_width
    )
    lazy = LazyTable(tuple(update.tables), history, axis)
    read = _reroute_lookups(update, lookups, lazy)

    with ir.inserting_before(update.op):
        lazy.refresh(history.sweep_rows())
        current = (read or CurrentRows(lazy, index)).take()
        update.advance(history)
        history.mark_current(index)
        update.apply(current)
    update.finish(startup)
    table.set_mark(name)
    return "call passes.catch_up before reading the table from the scope"


def _reroute_lookups(
    update: MomentumUpdate | AdaptiveUpdate, lookups: list[Lookup], lazy: LazyTable
) -> CurrentRows | None:
    """Let them read current rows. Returns those that the update needs, if a lookup has read just these."""
    table, order = update.table, ir.positions(update.table.program)
    early = [each for each in lookups if order[each.op.id()] < order[update.op.id()]]
    reads: list[tuple[Value, CurrentRows]] = []

    def read(is_early: bool, index: Value) -> Value:
        current = CurrentRows(lazy, index)
        reads.extend([(index, current)] * is_early)
        return current.weights

    # The gradient's repeats are merged anyway. Done first, that lets one read serve all its lookups.
    merge = Merge.find(table.program, table.name)
    numbers = {index.hash(): number for number, index in enumerate(merge.indices if merge else ())}
    shared = [each for each in early if each.index.hash() in numbers]
    if merge and shared and ir.hoist([merge.distinct, merge.places], shared[0].op):
        with ir.inserting_before(shared[0].op):
            found, places = (
                Rows(table.name, merge.distinct, read(True, merge.distinct)),
                merge.places_of_each(),
            )
        for lookup in shared:
            found.serve(lookup, places[numbers[lookup.index.hash()]])
        lookups = [each for each in lookups if each not in shared]
    for lookup in lookups:
        reroute(lookup, table.name, functools.partial(read, lookup in early))
    return next((current for index, current in reads if index.is_same(update.gradient.index)), None)


def _refuse_stale_readers(update: MomentumUpdate | AdaptiveUpdate, lookups: list[Lookup]) -> None:
    table, way_on = update.table, "move that to a program of its own, or leave the table dense"
    for lookup in lookups:
        if lookup.axis != update.gradient.axis:
            raise PassError(f"{table.name} is looked up along both of its axes; {way_on}")
        if ir.outermost(lookup.op) != lookup.op:
            raise PassError(
                f"{lookup.op.name()} reads {table.name} inside control flow; look the rows up before it"
            )
    known = [update.op, update.decay, *(lookup.op for lookup in lookups)]
    known.append(regulariser(table, update.op))
    known_ids = {op.id() for op in known if op is not None}
    readers = [(table.name, op) for op in table.readers()]
    for variable in (*update.tables, ir.operand(update.op, "velocity")):
        if variable is not None and not variable.is_same(table.value):
            readers += [(variable.name, op) for op in ir.users(variable)]
    for name, op in readers:
        if op.id() not in known_ids and ir.kind(op) not in ("shape", "shape64"):
            raise PassError(
                f"{op.name()} reads all of {name}, and would see rows that are out of date; {way_on}"
            )
