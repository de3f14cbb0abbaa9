"""An update of the rows looked up, in which the others and their optimizer state stay put.

    before: gather_grad -> [unscale, clip] -> optimizer(table, dense, state)
    after:  rows        -> [unscale, clip] -> gather(table, state) -> optimizer -> scatter_(table, state)

This changes the numbers: it is the update of the 2020 Partial FC code. Adam's bias correction still counts
the steps of the whole table.
"""

from __future__ import annotations

from passes.ir import Program
from passes.matching.table import Table
from passes.report import Report
from passes.rewrites.row_update import RowUpdate
from passes.rewrites.runner import already_done, check_startup, run_pass


def sampled_momentum_pass(
    program: Program, weight_name: str, startup_program: Program, *, unique_indices: bool = False
) -> Report:
    """Under Momentum or SGD, update only the rows that have a gradient. This changes the results.

    Other rows and their velocity stay as they are. With momentum 0 the pass removes the velocity.
    """
    return _run("sampled_momentum_pass", program, weight_name, startup_program, unique_indices, "momentum")


def sampled_adam_pass(program: Program, weight_name: str, *, unique_indices: bool = False) -> Report:
    """Under Adam, AdamW or Adagrad, update only the rows that have a gradient. This changes the results."""
    return _run("sampled_adam_pass", program, weight_name, None, unique_indices)


def _run(name: str, program: Program, weight_name: str, startup: Program, unique: bool, *only: str) -> Report:
    def rewrite(table: Table, startup: Program) -> str | None:
        note = already_done(table, "sampled")
        if not note:
            if only:
                check_startup(name, table, startup)
            RowUpdate.take(table, unique, *only).apply("sampled", startup)
        return note

    return run_pass(name, rewrite, program, weight_name, startup)
