"""Adam or AdamW for the rows looked up; the others, and their moments, stay put.

    before: gather_grad -> [unscale, clip] -> adam_(table, dense, moments)
    after:  rows        -> [unscale, clip] -> gather(table, moments) -> adam_ -> scatter_(table, moments)

This changes the numbers. Bias correction still counts the steps of the whole table.
"""

from __future__ import annotations

from passes import ir
from passes.adaptive_update import AdaptiveUpdate
from passes.ir import Program
from passes.report import Report
from passes.row_update import skip_table_casts
from passes.runner import already_done, run_pass
from passes.table import Table

NAME = "sampled_adam_pass"


def sampled_adam_pass(program: Program, weight_name: str, *, unique_indices: bool = False) -> Report:
    """Let Adam, AdamW or Adagrad move only the rows that have a gradient. It needs no other pass."""
    return run_pass(NAME, lambda table, _: _rewrite(table, unique_indices), program, weight_name)


def _rewrite(table: Table, unique_indices: bool) -> str | None:
    if note := already_done(table, NAME):
        return note
    update = AdaptiveUpdate.take(table, unique_indices)
    with ir.inserting_before(update.op):
        update.apply(update.read())
    update.finish(None)
    skip_table_casts(table)
    table.set_mark(NAME)
    return None
