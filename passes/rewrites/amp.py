"""Loss scaling on the gradient of the rows looked up, not on a table-sized one.

    before: gather_grad -> check_finite_and_unscale_, update_loss_scaling_ -> [clip] -> optimizer
    after:  rows -> check_finite_and_unscale_, update_loss_scaling_ -> [clip] -> gather_grad -> optimizer

The rows are unscaled and checked like any other gradient. Dropping the table from those ops instead would
multiply its learning rate by the loss scale, and let an infinity in.
"""

from __future__ import annotations

from passes import ir
from passes.ir import Program
from passes.matching.row_gradient import DenseGradient
from passes.matching.table import Table
from passes.report import Report
from passes.rewrites import program_desc
from passes.rewrites.runner import run_pass


def amp_pass(program: Program, weight_name: str, *, unique_indices: bool = False) -> Report:
    """Make the loss-scaling ops unscale and check only the gradient of the rows that were looked up.

    The results do not change. `gather_optimization_pass` includes this pass, so their order does not matter.
    """
    if ir.is_program_desc(program):
        return program_desc.amp_pass(program, weight_name, unique_indices)
    return run_pass("amp_pass", lambda table, _: _rewrite(table, unique_indices), program, weight_name)


def _rewrite(table: Table, unique_indices: bool) -> str | None:
    dense = None if table.mark else DenseGradient.trace(table, table.update_op())
    if dense is None or not dense.loss_scaling:
        return "nothing to do: no loss-scaling op reads a dense gradient"
    dense.densify_last(unique_indices)
    return None
