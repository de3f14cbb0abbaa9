"""Rows of a lazily updated table, brought up to date as they are read."""

from __future__ import annotations

from dataclasses import dataclass

import paddle

from passes import ir, rows
from passes.history import History, variable_names
from passes.ir import Value, ops


@dataclass(frozen=True)
class LazyTable:
    """The variables of such a table in one program. The methods emit ops at the current insertion point."""

    weights: Value
    velocity: Value | None
    history: History
    axis: int

    @classmethod
    def find(cls, variables: dict[str, Value], name: str) -> LazyTable | None:
        """The table `name` among a program's variables, if the lazy pass rewrote it.

        It is told by its sweep, the first `refresh`, since a saved program keeps no attribute of ours.
        """
        names = variable_names(name)
        if not set(names.values()) <= set(variables):
            return None
        history = History(**{field: variables[each] for field, each in names.items()})
        ops_in_order = list(ir.walk(history.steps.get_defining_op().get_parent_block()))
        marks = ir.users(history.last_step)
        sweep = next((op for op in ops_in_order if op in marks and ir.kind(op) == "scatter_"), None)
        swept = [] if sweep is None else ir.users(sweep.operand_source(1))
        reads = [op for op in ops_in_order if op in swept and ir.kind(op) in ("gather", "index_select")]
        tables = [op.operand_source(0) for op in reads if op.operand_source(0).ndim == 2]
        if not tables:
            return None
        axis = int(any(ir.kind(op) == "index_select" for op in reads))
        return cls(tables[0], tables[1] if len(tables) > 1 else None, history, axis)

    def refresh(self, index: Value) -> Value:
        """Store the rows `index`, which must be distinct, as they are now. Returns their weights."""
        current = CurrentRows(self, index)
        if self.velocity is not None:
            rows.write(self.velocity, index, current.take_velocity(), self.axis)
        rows.write(self.weights, index, current.weights, self.axis)
        self.history.mark_current(index)
        return current.weights


class CurrentRows:
    """Reads some rows and catches their weights up, without writing any variable."""

    def __init__(self, table: LazyTable, index: Value) -> None:
        factors = table.history.factors(index, table.weights.dtype)
        if table.axis == 1:
            factors = [paddle.transpose(factor, [1, 0]) for factor in factors]
        ww, wv, self._vw, self._vv = factors
        self._stored = rows.read(table.weights, index, table.axis)
        if table.velocity is None:
            self._velocity = None
            self.weights = ops.multiply_(self._stored, ww)
        else:
            self._velocity = rows.read(table.velocity, index, table.axis)
            self.weights = ops.add_(ops.multiply(self._stored, ww), ops.multiply(self._velocity, wv))

    def take_velocity(self) -> Value | None:
        """Catch the velocity up too. It uses up the stored rows, so call it once."""
        if self._velocity is None:
            return None
        return ops.add_(ops.multiply_(self._velocity, self._vv), ops.multiply_(self._stored, self._vw))
