"""A step of Adam, AdamW or Adagrad on some rows alone.

The optimizer's op stays, with its settings, step count and skip on overflow, and works on copies of the rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import paddle

from passes import history, ir, momentum_law, rows
from passes.adam_law import Series
from passes.errors import PassError
from passes.history import History
from passes.ir import Operation, Program, Value, ops
from passes.row_gradient import DenseGradient, RowGradient
from passes.row_update import decoupled_decay
from passes.table import Table

KINDS = ("adam_", "adamw_", "adagrad_")
_STATE = ("moment", "moment1", "moment2", "moment2_max")
_WAYS_ON = 'update="sampled" leaves idle rows alone, which changes the numbers; or leave the table dense'


def adam_constants(op: Operation) -> dict[str, float]:
    """The betas and epsilon as the op's kernel gets them."""
    found = {}
    for name in ("beta1", "beta2", "epsilon"):
        value = ir.operand(op, name)
        if (number := ir.literal(value)) is None:
            raise PassError(f"the {name} of {op.name()} is only known at run time; {_WAYS_ON}")
        found[name] = number if value.dtype == paddle.float64 else float(np.float32(number))
    return found


def own_decay(op: Operation) -> float:
    """AdamW's."""
    return op.attrs()["coeff"] if op.attrs().get("with_decay") else 0.0


@dataclass(frozen=True)
class AdaptiveUpdate:
    table: Table
    op: Operation
    gradient: RowGradient
    l2: float
    decay: Operation | None

    @classmethod
    def take(cls, table: Table, unique_indices: bool) -> AdaptiveUpdate:
        """Read the table's update. The caller must `apply` and `finish` it."""
        op = table.update_op(*KINDS)
        decay, dense = decoupled_decay(table, op), DenseGradient.trace(table, op)
        return cls(table, op, dense.to_rows(unique_indices), dense.decay, decay)

    @property
    def tables(self) -> list[Value]:
        """The variable that holds the true weights, and those of the state."""
        return list(self._tables().values())

    @property
    def is_adam(self) -> bool:
        return ir.kind(self.op) != "adagrad_"

    @property
    def history_width(self) -> int:
        """0 if idle rows do not move. Refuses if they move in a way that cannot be caught up."""
        settings, name = self.op.attrs(), self.table.name
        if self.l2:
            raise PassError(
                f"under {self.op.name()}, L2 decay gives every row of {name} a gradient in every step, which "
                f"cannot be caught up; use AdamW's weight_decay instead; {_WAYS_ON}"
            )
        if settings.get("amsgrad") or settings.get("lr_ratio", 1) != 1:
            raise PassError(f"rows of {name} cannot be caught up under amsgrad or an lr_ratio; {_WAYS_ON}")
        if self.is_adam:
            return Series.shortest(**adam_constants(self.op)).width
        return 0 if self.decay is None else history.LINEAR_WIDTH

    def read(self) -> list[Value]:
        """The stored rows of `tables` that have a gradient."""
        return [rows.read(table, self.gradient.index, self.gradient.axis) for table in self.tables]

    def advance(self, kept: History) -> None:
        """Before `apply`, which counts the step in the betas' powers."""
        keep = paddle.ones([1], "float64") if self.decay is None else self.decay.operand_source(1)
        if not self.is_adam:
            return kept.advance(momentum_law.decayed(kept.products, keep))
        series, skips = Series.shortest(**adam_constants(self.op)), ir.operand(self.op, "skip_update")
        powers = [ir.operand(self.op, f"beta{number}_pow") for number in (1, 2)]
        taken = None if skips is None else paddle.logical_not(skips).astype("float64").reshape([1])
        lr = ir.cast(ir.operand(self.op, "learning_rate"), paddle.float64)
        if own_decay(self.op):
            loss = lr * ir.constant(np.array([own_decay(self.op)]))
            keep = ir.cast(keep, paddle.float64) * (1 - (loss if taken is None else loss * taken))
        opened = kept.with_current_slot(series.opened(powers[1]))
        return kept.advance(series.advanced(opened, lr, powers, keep, taken))

    def apply(self, current: Sequence[Value]) -> None:
        """Update these rows of `tables`, which are overwritten, and store them."""
        op, (index, grad, axis) = self.op, vars(self.gradient).values()
        tables, dense = self._tables(), ir.operand(op, "grad")
        inputs = {name: ir.cast(each, tables[name].dtype) for name, each in zip(tables, current, strict=True)}
        weights = next(iter(inputs.values()))
        if self.l2:
            grad = ops.add(grad, ir.cast(paddle.scale(weights, self.l2), grad.dtype))
        if self.decay is not None:
            inputs["param"] = ops.multiply_(weights, self.decay.operand_source(1))
        if "param" not in tables:
            tables["param"], inputs["param"] = self.table.value, ops.cast(weights, self.table.value.dtype)
        for name, value in {**inputs, "grad": grad}.items():
            op.operand(op.get_input_names().index(name)).set_source(value)
        with ir.inserting_after(op):
            for name, variable in tables.items():
                updated = op.result(op.get_output_names().index(f"{name}_out"))
                updated.set_type(inputs[name].type())
                rows.write(variable, index, updated, axis)
        if not dense.is_same(self.gradient.rows):
            ir.erase([dense.get_defining_op()])

    def finish(self, startup: Program | None) -> None:
        """Remove the whole-table decay."""
        ir.erase([] if self.decay is None else [self.decay])

    def _tables(self) -> dict[str, Value]:
        master = ir.operand(self.op, "master_param")
        state = {name: value for name in _STATE if (value := ir.operand(self.op, name)) is not None}
        return {**({"param": self.table.value} if master is None else {"master_param": master}), **state}
