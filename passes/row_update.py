"""An optimizer's step on some rows alone: gather them, update them, scatter them back."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import paddle

from passes import history, ir, momentum_law, rows, sparse_momentum
from passes.errors import PassError
from passes.history import History
from passes.ir import Operation, Program, Value, ops
from passes.rerouting import reroute
from passes.row_gradient import DenseGradient, RowGradient
from passes.table import Table

# In a program's attributes: the shape and dtype of each variable that a pass has made needless.
DROPPED = "_dropped_variables"


def l2_coefficient(update: Operation) -> float:
    """The L2 decay that the op `update` applies by itself."""
    settings = update.attrs()
    return settings["regularization_coeff"] if settings.get("regularization_method") == "l2_decay" else 0.0


def decoupled_decay(table: Table, update: Operation) -> Operation | None:
    """The op `multiply_(table, keep)`, if the table is scaled by one number just before its update."""
    readers = table.readers()
    scalings = [op for op in readers if ir.kind(op) == "multiply_" and table.holds(op.operand_source(0))]
    if not scalings:
        return None
    decay = scalings[0]
    # Gradient ops take only the table's shape, and a `scale` is the L2 regulariser, which follows the decay.
    later = [op for op in readers[readers.index(decay) + 1 :] if not ir.kind(op).endswith(("_grad", "scale"))]
    if (
        len(scalings) > 1
        or later[:1] != [update]
        or not decay.operand_source(0).is_same(table.value)
        or not ir.is_scalar(decay.operand_source(1))
        or decay.get_parent_block().parent_op != update.get_parent_block().parent_op
        or ir.operand(update, "master_param") is not None
    ):
        raise PassError(
            f"{decay.name()} changes {table.name} in place, other than as decay just before the update"
        )
    return decay


def skip_table_casts(table: Table) -> None:
    """Cast the rows looked up, not the whole table."""
    for lookup in table.lookups():
        if ir.producer(lookup.source) == "cast":
            reroute(lookup, table.name, functools.partial(rows.read, table.value, axis=lookup.axis))


@dataclass(frozen=True)
class MomentumUpdate:
    """What a `sparse_momentum` or an `sgd_` does to the table. SGD is momentum with mu = 0."""

    table: Table
    op: Operation
    gradient: RowGradient
    l2: float
    decay: Operation | None

    @classmethod
    def take(cls, table: Table, unique_indices: bool) -> MomentumUpdate:
        """Read the table's update. The caller must `finish` it."""
        if ir.kind(table.update_op()) in ("momentum_", "sparse_momentum") and table.mark is None:
            raise PassError(f"run gather_optimization_pass on {table.name} first")
        op = table.update_op("sparse_momentum", "sgd_")
        decay = decoupled_decay(table, op)
        if ir.kind(op) == "sparse_momentum":
            return cls(table, op, sparse_momentum.gradient_of(op), l2_coefficient(op), decay)
        dense = DenseGradient.trace(table, op)
        return cls(table, op, dense.to_rows(unique_indices), dense.decay, decay)

    @property
    def lr(self) -> Value:
        return ir.operand(self.op, "learning_rate")

    @property
    def mu(self) -> float:
        return self.op.attrs().get("mu", 0.0)

    @property
    def nesterov(self) -> bool:
        return self.op.attrs().get("use_nesterov", False)

    @property
    def keep(self) -> Value | None:
        return None if self.decay is None else self.decay.operand_source(1)

    @property
    def weights(self) -> Value:
        """The variable that holds the true weights."""
        master = ir.operand(self.op, "master_param")
        return self.table.value if master is None else master

    @property
    def velocity(self) -> Value | None:
        return ir.operand(self.op, "velocity") if self.mu else None

    @property
    def tables(self) -> list[Value]:
        return [self.weights] if self.velocity is None else [self.weights, self.velocity]

    @property
    def history_width(self) -> int:
        return history.LINEAR_WIDTH

    def read(self) -> list[Value]:
        """The stored rows of `tables` that have a gradient."""
        return [rows.read(table, self.gradient.index, self.gradient.axis) for table in self.tables]

    def advance(self, kept: History) -> None:
        kept.advance(
            momentum_law.advanced(kept.products, self.lr, self.mu, self.l2, self.nesterov, self.keep)
        )

    def apply(self, current: Sequence[Value]) -> None:
        """Update these rows of `tables`, which are overwritten, and store them."""
        weights, velocity = current[0], current[1] if len(current) > 1 else None
        index, axis = self.gradient.index, self.gradient.axis
        grad = ir.cast(self.gradient.rows, weights.dtype)
        if self.keep is not None:
            weights = ops.multiply_(weights, ir.cast(self.keep, weights.dtype))
        if velocity is None:
            if self.l2:
                # w -= (lr * l2) * w. A factor 1 - lr * l2 would round most of a small decay away.
                weights = ops.sgd_(weights, paddle.scale(self.lr, self.l2), weights, None, False)[0]
            weights = ops.sgd_(weights, self.lr, grad, None, False)[0]
        else:
            settings = (self.mu, self.nesterov, "l2_decay" if self.l2 else "", self.l2, False, 1.0)
            weights, velocity, _ = ops.momentum_(weights, grad, velocity, self.lr, None, *settings)
            rows.write(self.velocity, index, velocity, axis)
        rows.write(self.weights, index, weights, axis)
        if not self.weights.is_same(self.table.value):
            rows.write(self.table.value, index, weights, axis)

    def finish(self, startup: Program | None) -> None:
        """Remove the whole-table ops, and a velocity that nothing needs any more."""
        velocity = ir.operand(self.op, "velocity")
        stores = [store for result in self.op.results() for store in ir.users(result)]
        ir.erase([*stores, self.op, *([] if self.decay is None else [self.decay])])
        if velocity is not None and velocity.use_empty() and startup is not None:
            known = self.table.program.__dict__
            known[DROPPED] = {**known.get(DROPPED, {}), velocity.name: (velocity.shape, velocity.dtype)}
            ir.remove_from_startup(startup, velocity.name)
            ir.erase([velocity.get_defining_op()])
