"""An optimizer's step on some rows alone: gather them, update them, scatter them back."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from passes import ir, rows
from passes.errors import PassError
from passes.ir import Operation, Program, Value
from passes.matching.rerouting import reroute
from passes.matching.row_gradient import DenseGradient, RowGradient
from passes.matching.table import Table
from passes.optimizers import Optimizer
from passes.rewrites import sparse_momentum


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
class RowUpdate:
    table: Table
    op: Operation
    optimizer: Optimizer
    gradient: RowGradient
    decay: Operation | None

    @classmethod
    def take(cls, table: Table, unique_indices: bool, *names: str) -> RowUpdate:
        """Read the table's update, by one of the optimizers `names` or by any. The caller must `apply` it."""
        optimizer = table.optimizer(*names)
        op = table.update_op()
        sparse_momentum.refuse_rescaling(op.attrs())
        decay = decoupled_decay(table, op)
        if ir.kind(op) == "sparse_momentum":
            return cls(table, op, optimizer, sparse_momentum.gradient_of(op), decay)
        dense = DenseGradient.trace(table, op)
        return cls(table, op, table.optimizer(l2=dense.decay), dense.to_rows(unique_indices), decay)

    @property
    def keep(self) -> Value | None:
        return None if self.decay is None else self.decay.operand_source(1)

    @property
    def tables(self) -> dict[str, Value]:
        """The variable that holds the true weights, and those of the state, by the op's names for them."""
        master = ir.operand(self.op, "master_param")
        weights = {"param": self.table.value} if master is None else {"master_param": master}
        return weights | {name: ir.operand(self.op, name) for name in self.optimizer.used_state()}

    def apply(self, mark: str, startup: Program | None, current: Sequence[Value] = ()) -> None:
        """Update the `current` rows of `tables`, by default the stored ones, in place of all rows."""
        op = self.op
        index = self.gradient.index
        axis = self.gradient.axis
        tables = self.tables
        dense = ir.operand(op, "grad")
        state = [ir.operand(op, name) for name in self.optimizer.state]
        with ir.inserting_before(op):
            found = current or [rows.read(table, index, axis) for table in tables.values()]
            inputs = {
                name: ir.cast(each, tables[name].dtype) for name, each in zip(tables, found, strict=True)
            }
            if "param" not in tables:
                tables["param"] = self.table.value
                inputs["param"] = ir.ops.cast(found[0], self.table.value.dtype)
            updated = self.optimizer.step(op, inputs, self.gradient.rows, self.keep)
        with ir.inserting_after(op):
            for name, variable in tables.items():
                rows.write(variable, index, updated[name], axis)
        if updated["param"].get_defining_op() != op:
            ir.erase([op, *(store for result in op.results() for store in ir.users(result))])
        elif not dense.is_same(self.gradient.rows):
            ir.erase([dense.get_defining_op()])
        if self.decay is not None:
            ir.erase([self.decay])
        dropped = []
        if startup is not None:
            dropped = [each for each in state if each is not None and each.use_empty()]
        self.table.set_mark(mark, [each.name for each in dropped])
        for each in dropped:
            ir.remove_from_startup(startup, each.name)
            ir.erase([each.get_defining_op()])
        skip_table_casts(self.table)
