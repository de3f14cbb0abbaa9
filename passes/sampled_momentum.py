"""Momentum for the rows looked up; the others, and their velocity, stay put.

    before: sparse_momentum(table, rows, velocity, index)
    after:  gather(table), gather(velocity) -> momentum_ -> scatter_(table), scatter_(velocity)

This changes the numbers: it is the update of the 2020 Partial FC code.
"""

from __future__ import annotations

from passes import ir
from passes.ir import Program
from passes.report import Report
from passes.row_update import MomentumUpdate, skip_table_casts
from passes.runner import already_done, check_startup, run_pass
from passes.table import Table

NAME = "sampled_momentum_pass"


def sampled_momentum_pass(
    program: Program, weight_name: str, startup_program: Program, *, unique_indices: bool = False
) -> Report:
    """After `gather_optimization_pass`: let rows without a gradient neither decay nor coast."""

    def rewrite(table: Table, startup: Program) -> str | None:
        if note := already_done(table, NAME):
            return note
        check_startup(NAME, table, startup)
        update = MomentumUpdate.take(table, unique_indices)
        with ir.inserting_before(update.op):
            update.apply(update.read())
        update.finish(startup)
        skip_table_casts(table)
        table.set_mark(NAME)
        return None

    return run_pass(NAME, rewrite, program, weight_name, startup_program)
