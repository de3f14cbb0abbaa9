"""An update that needs no table-sized gradient.

    before: gather_grad(index, rows)   -> [unscale, clip] -> momentum_(table, dense, velocity)
    after:  merge repeats(index, rows) -> [unscale, clip] -> sparse_momentum(table, rows, velocity, index)

SGD without decay moves only the rows looked up, so it becomes gather, sgd_ and scatter_.
"""

from __future__ import annotations

from passes import ir, program_desc, sparse_momentum
from passes.ir import Program
from passes.report import Report
from passes.row_gradient import DenseGradient
from passes.row_update import MomentumUpdate, decoupled_decay, l2_coefficient, skip_table_casts
from passes.runner import run_pass
from passes.table import Table

NAME = "gather_optimization_pass"


def gather_optimization_pass(program: Program, weight_name: str, *, unique_indices: bool = False) -> Report:
    """Update the table, under Momentum or SGD, from the gradient of its rows. The numbers do not change.

    `unique_indices=True` promises that in any one step the indices are distinct and not negative, over all
    lookups that have a gradient. That saves merging repeats; a broken promise gives wrong numbers.
    """
    if ir.is_program_desc(program):
        return program_desc.gather_optimization_pass(program, weight_name, unique_indices)
    return run_pass(NAME, lambda table, _: _rewrite(table, unique_indices), program, weight_name)


def _rewrite(table: Table, unique_indices: bool) -> str | None:
    if table.mark:
        return "nothing to do: the update already works on rows"
    update = table.update_op("momentum_", "sgd_")
    sparse_momentum.refuse_rescaling(update.attrs())
    dense = DenseGradient.trace(table, update)
    if ir.kind(update) == "momentum_":
        l2 = l2_coefficient(update) + dense.decay
        sparse_momentum.insert(update, table.name, dense.to_rows(unique_indices), l2)
        ir.erase([update])
        table.set_mark(NAME)
        skip_table_casts(table)
        return f"{sparse_momentum.SLOWER}; call lazy_momentum_pass next, which replaces it"
    elif dense.decay or decoupled_decay(table, update):
        if dense.derived:
            dense.densify_last(unique_indices)
        return "SGD's decay moves every row; lazy_momentum_pass removes that work"
    else:
        sgd = MomentumUpdate.take(table, unique_indices)
        with ir.inserting_before(update):
            sgd.apply(sgd.read())
        sgd.finish(None)
        table.set_mark("rows")
    skip_table_casts(table)
    return None
