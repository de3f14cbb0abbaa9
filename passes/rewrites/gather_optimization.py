"""An update that needs no table-sized gradient.

    before: gather_grad(index, rows)   -> [unscale, clip] -> momentum_(table, dense, velocity)
    after:  merge repeats(index, rows) -> [unscale, clip] -> sparse_momentum(table, rows, velocity, index)

SGD without decay moves only the rows looked up, so it becomes gather, sgd_ and scatter_.
"""

from __future__ import annotations

from passes import ir
from passes.ir import Program
from passes.matching.row_gradient import DenseGradient
from passes.matching.table import Table
from passes.report import Report
from passes.rewrites import program_desc, sparse_momentum
from passes.rewrites.row_update import RowUpdate, decoupled_decay, skip_table_casts
from passes.rewrites.runner import run_pass

NAME = "gather_optimization_pass"


def gather_optimization_pass(program: Program, weight_name: str, *, unique_indices: bool = False) -> Report:
    """Remove the table's dense gradient, under Momentum or SGD. The results do not change.

    Momentum becomes Paddle's `sparse_momentum` op, and SGD without weight decay updates the rows directly.
    """
    if ir.is_program_desc(program):
        return program_desc.gather_optimization_pass(program, weight_name, unique_indices)
    return run_pass(NAME, lambda table, _: _rewrite(table, unique_indices), program, weight_name)


def _rewrite(table: Table, unique_indices: bool) -> str | None:
    if table.mark:
        return "nothing to do: the update already works on rows"
    optimizer = table.optimizer("momentum")
    update = table.update_op()
    sparse_momentum.refuse_rescaling(update.attrs())
    dense = DenseGradient.trace(table, update)
    if ir.kind(update) == "momentum_":
        sparse_momentum.insert(update, table.name, dense.to_rows(unique_indices), optimizer.l2 + dense.decay)
        ir.erase([update])
        table.set_mark("sparse_momentum")
        skip_table_casts(table)
        return f"{sparse_momentum.SLOWER}; call lazy_momentum_pass next, which replaces it"
    if dense.decay or decoupled_decay(table, update):
        if dense.derived:
            dense.densify_last(unique_indices)
        return "SGD's decay moves every row; lazy_momentum_pass removes that work"
    RowUpdate.take(table, unique_indices).apply("rows", None)
    return None
