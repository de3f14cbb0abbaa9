"""Adam or AdamW for the rows looked up; the others, and their moments, stay put.

    before: gather_grad -> [unscale, clip] -> adam_(table, dense, moments)
    after:  rows        -> [unscale, clip] -> gather(table, moments) -> adam_ -> scatter_(table, moments)

This changes the numbers. Bias correction still counts the steps of the whole table.
"""

from __future__ import annotations

import paddle

from passes import ir, rows
from passes.ir import Program, ops
from passes.report import Report
from passes.row_gradient import DenseGradient
from passes.row_update import decoupled_decay, skip_table_casts
from passes.runner import already_done, run_pass
from passes.table import Table

NAME = "sampled_adam_pass"
_PER_ROW = ("param", "moment1", "moment2", "moment2_max", "master_param")


def sampled_adam_pass(program: Program, weight_name: str, *, unique_indices: bool = False) -> Report:
    """Let Adam or AdamW move only the rows that have a gradient. It needs no other pass before it."""
    return run_pass(NAME, lambda table, _: _rewrite(table, unique_indices), program, weight_name)


def _rewrite(table: Table, unique_indices: bool) -> str | None:
    if note := already_done(table, NAME):
        return note
    adam = table.update_op("adam_", "adamw_")
    decay = decoupled_decay(table, adam)
    dense = DenseGradient.trace(table, adam)
    gradient = dense.to_rows(unique_indices)
    index, axis = gradient.index, gradient.axis
    state = {name: value for name in _PER_ROW if (value := ir.operand(adam, name)) is not None}
    state["param"] = table.value
    dense_input = ir.operand(adam, "grad")

    # The op stays, with its settings, step count and skip on overflow, and works on copies of the rows.
    with ir.inserting_before(adam):
        inputs = {name: rows.read(variable, index, axis) for name, variable in state.items()}
        inputs["grad"] = gradient.rows
        if dense.decay:
            weights = inputs.get("master_param", inputs["param"])
            l2 = ir.cast(paddle.scale(weights, dense.decay), gradient.rows.dtype)
            inputs["grad"] = ops.add(gradient.rows, l2)
        if decay is not None:
            inputs["param"] = ops.multiply_(inputs["param"], decay.operand_source(1))
    for name, value in inputs.items():
        adam.operand(adam.get_input_names().index(name)).set_source(value)
    with ir.inserting_after(adam):
        for name, variable in state.items():
            updated = adam.result(adam.get_output_names().index(f"{name}_out"))
            updated.set_type(inputs[name].type())
            rows.write(variable, index, updated, axis)
    if not dense_input.is_same(gradient.rows):
        ir.erase([dense_input.get_defining_op()])
    if decay is not None:
        ir.erase([decay])
    skip_table_casts(table)
    table.set_mark(NAME)
    return None
