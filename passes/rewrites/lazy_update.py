"""The dense update's result at the cost of the rows looked up.

    before: gather(table) ... optimizer(table, gradient, state)                   visits the whole table
    after:  gather(table, state) -> catch up ... optimizer(rows) -> scatter_(table, state), history

A row without a gradient still decays and moves, but that can wait until the row is next read (see
`history`). The forward half writes nothing; every write stands where the old update stood.
"""

from __future__ import annotations

import functools

import paddle

from passes import ir, optimizers
from passes.errors import PassError
from passes.ir import Program, Value
from passes.lazy import history, owner
from passes.lazy.table import CurrentRows, LazyRows, LazyTable
from passes.matching.repeats import Merge
from passes.matching.rerouting import Rows, reroute
from passes.matching.row_gradient import regulariser
from passes.matching.table import Lookup, Table
from passes.report import Report
from passes.rewrites.row_update import RowUpdate
from passes.rewrites.runner import already_done, check_startup, run_pass


def lazy_momentum_pass(
    program: Program, weight_name: str, startup_program: Program, *, unique_indices: bool = False
) -> Report:
    """Give the table the lazy update, under Momentum or SGD. The results do not change.

    It works with or without `gather_optimization_pass` before it. With momentum 0 it removes the velocity.
    """
    return run_lazy_pass(
        "lazy_momentum_pass", program, weight_name, startup_program, unique_indices, "momentum"
    )


def run_lazy_pass(
    name: str, program: Program, weight: str, startup: Program, unique: bool, *only: str
) -> Report:
    def rewrite(table: Table, startup: Program) -> str | None:
        note = already_done(table, "lazy")
        if not note:
            check_startup(name, table, startup)
            _rewrite(RowUpdate.take(table, unique, *only), startup)
        return note

    report = run_pass(name, rewrite, program, weight, startup)
    scope = paddle.static.global_scope()
    for lazy in LazyTable.all_in(program):
        owner.refreshing(lazy)
        # A table that has been trained already gets its history now. Running startup again would lose it.
        if lazy.name != report.subject:
            continue
        held = [scope.find_var(each) for each in lazy.lagging]
        if all(each and each.get_tensor().shape() == list(lazy.shape) for each in held):
            owner.bring_up_to_date([lazy], scope)
    return report


def _rewrite(update: RowUpdate, startup: Program) -> None:
    table = update.table
    optimizer = update.optimizer
    index = update.gradient.index
    axis = update.gradient.axis
    if reason := optimizer.why_not_lazy():
        raise PassError(
            f"unused rows of {table.name} cannot be caught up under {update.op.name()}: {reason}. "
            'update="sampled" leaves them alone, which changes the numbers; or leave the table dense'
        )
    width = optimizer.history_width(update.decay is not None)
    if not width:
        update.apply("rows", startup)
        return
    lookups = table.lookups()
    tables = list(update.tables.values())
    _refuse_stale_readers(update, lookups)
    num_rows = max(table.value.shape[axis], 1)
    sweep_period = min(num_rows, history.SWEEP_PERIOD)
    lazy = LazyTable(
        name=table.name,
        optimizer=optimizers.name_of(type(optimizer)),
        axis=axis,
        shape=tuple(table.value.shape),
        ring=(sweep_period + 1, width),
        tables=tuple(each.name for each in tables),
        dtypes=tuple(ir.dtype_name(each.dtype) for each in (table.value, *tables)),
    )
    lazy.start_history(startup)
    stored = LazyRows(lazy, table.program)
    read = _reroute_lookups(update, lookups, stored)
    kept = stored.history
    with ir.inserting_before(update.op):
        stored.refresh(kept.sweep_rows())
        current = (read or CurrentRows(stored, index)).take()
        keep = paddle.full([1], 1, "float64") if update.keep is None else update.keep
        kept.advance(optimizer.advanced(kept, update.op, keep), optimizer.identity(width))
        kept.mark_current(index)
    update.apply("lazy", startup, current)
    lazy.vouch_for(table.program)


def _reroute_lookups(update: RowUpdate, lookups: list[Lookup], lazy: LazyRows) -> CurrentRows | None:
    """Let the lookups read current rows. Returns the update's rows, if a lookup has read exactly those."""
    table = update.table
    order = ir.positions(update.table.program)
    early = [each for each in lookups if order[each.op.id()] < order[update.op.id()]]
    reads: list[tuple[Value, CurrentRows]] = []

    def read(is_early: bool, index: Value) -> Value:
        current = CurrentRows(lazy, index)
        if is_early:
            reads.append((index, current))
        return current.weights

    # The gradient's repeats are merged anyway. Done first, that lets one read serve all its lookups.
    merge = Merge.find(table.program, table.name)
    numbers = {index.hash(): number for number, index in enumerate(merge.indices)} if merge else {}
    shared = [each for each in early if each.index.hash() in numbers]
    if merge and shared and ir.hoist([merge.distinct, merge.places], shared[0].op):
        with ir.inserting_before(shared[0].op):
            found = Rows(table.name, merge.distinct, read(True, merge.distinct))
            places = merge.places_of_each()
        for lookup in shared:
            found.serve(lookup, places[numbers[lookup.index.hash()]])
        lookups = [each for each in lookups if each not in shared]
    for lookup in lookups:
        reroute(lookup, table.name, functools.partial(read, lookup in early))
    return next((current for index, current in reads if index.is_same(update.gradient.index)), None)


def _refuse_stale_readers(update: RowUpdate, lookups: list[Lookup]) -> None:
    table = update.table
    advice = "move that to a program of its own, or leave the table dense"
    for lookup in lookups:
        if lookup.axis != update.gradient.axis:
            raise PassError(f"{table.name} is looked up along both of its axes; {advice}")
        if ir.outermost(lookup.op) != lookup.op:
            raise PassError(
                f"{lookup.op.name()} reads {table.name} inside control flow; look the rows up before it"
            )
    known = [update.op, update.decay, *(lookup.op for lookup in lookups)]
    known.append(regulariser(table, update.op))
    known_ids = {op.id() for op in known if op is not None}
    readers = [(table.name, op) for op in table.readers()]
    for variable in (*update.tables.values(), *(ir.operand(update.op, x) for x in update.optimizer.state)):
        if variable is not None and not variable.is_same(table.value):
            readers += [(variable.name, op) for op in ir.users(variable)]
    for name, op in readers:
        if op.id() not in known_ids and ir.kind(op) not in ("shape", "shape64"):
            raise PassError(
                f"{op.name()} reads all of {name}, and would see rows that are out of date; {advice}"
            )
