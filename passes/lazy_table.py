"""Rows of a lazily updated table, brought up to date as they are read."""

from __future__ import annotations

from dataclasses import dataclass

import paddle

from passes import ir, rows
from passes.history import History, variable_names
from passes.ir import Program, Value, ops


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

        It is told by its sweep, the first `refresh`, since a saved program keeps no attribute of ours. Or one
        custom operator does the whole update, and takes the weights before the velocity.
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
        fused = [op for op in marks if op.name().startswith("custom_op.")][:1]
        sources = [op.operand_source(0) for op in reads] or [
            each for op in fused for each in op.operands_source()
        ]
        tables = [
            each
            for each in sources
            if each.initialized() and each.persistable and each.shape == variables[name].shape
        ]
        tables = [each for each in tables if not each.is_same(history.products)]
        if not tables:
            return None
        axis = int(any(ir.kind(op) == "index_select" for op in reads))
        return cls(tables[0], tables[1] if len(tables) > 1 else None, history, axis)

    def declared_in(self, program: Program) -> LazyTable:
        """The same variables of the scope, for another program."""
        held = ir.variables(program)

        def twin(each: Value) -> Value:
            if each.name in held and held[each.name].dtype == each.dtype:
                return held[each.name]
            return ir.declare_variable(program, each.name, each.shape, each.dtype)

        history = History(twin(self.history.last_step), twin(self.history.products), twin(self.history.steps))
        return LazyTable(
            twin(self.weights), None if self.velocity is None else twin(self.velocity), history, self.axis
        )

    def refresh(self, index: Value) -> Value:
        """Store the rows `index`, which must be distinct, as they are now. Returns their weights."""
        current = CurrentRows(self, index)
        for table, values in ((self.velocity, current.take_velocity()), (self.weights, current.weights)):
            if table is not None and table.dtype == paddle.bfloat16:
                ir.put_rows(table, index, ir.cast(values, table.dtype))
            elif table is not None:
                rows.write(table, index, values, self.axis)
        self.history.mark_current(index)
        return current.weights


class CurrentRows:
    """Reads some rows and catches their weights up, without writing any variable."""

    def __init__(self, table: LazyTable, index: Value) -> None:
        dtype = paddle.float32 if table.weights.dtype == paddle.bfloat16 else table.weights.dtype
        factors = table.history.factors(index, dtype)
        if table.axis == 1:
            factors = [paddle.transpose(factor, [1, 0]) for factor in factors]
        ww, wv, self._vw, self._vv = factors
        self._stored = ir.cast(rows.read(table.weights, index, table.axis), dtype)
        if table.velocity is None:
            self._velocity = None
            self.weights = ops.multiply_(self._stored, ww)
        else:
            self._velocity = ir.cast(rows.read(table.velocity, index, table.axis), dtype)
            self.weights = ops.add_(ops.multiply(self._stored, ww), ops.multiply(self._velocity, wv))

    def take_velocity(self) -> Value | None:
        """Catch the velocity up too. It uses up the stored rows, so call it once."""
        if self._velocity is None:
            return None
        return ops.add_(ops.multiply_(self._velocity, self._vv), ops.multiply_(self._stored, self._vw))
