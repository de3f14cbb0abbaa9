"""Rows of a lazily updated table, brought up to date as they are read."""

from __future__ import annotations

from dataclasses import dataclass

import paddle

from passes import history, ir, rows
from passes.history import History, variable_names
from passes.ir import Program, Value


@dataclass(frozen=True)
class LazyTable:
    """The variables of such a table in one program. The methods emit ops at the current insertion point."""

    tables: tuple[Value, ...]  # the weights, then the state that bears on them
    history: History
    axis: int

    @property
    def weights(self) -> Value:
        return self.tables[0]

    @classmethod
    def find(cls, variables: dict[str, Value], name: str) -> LazyTable | None:
        """The table `name` among a program's variables, if the lazy pass rewrote it.

        It is told by its sweep, the first `refresh`, since a saved program keeps no attribute of ours. Or one
        custom operator does the whole update, and takes the weights before their state.
        """
        names = variable_names(name)
        if not set(names.values()) <= set(variables):
            return None
        kept = History(**{field: variables[each] for field, each in names.items()})
        ops_in_order = list(ir.walk(kept.steps.get_defining_op().get_parent_block()))
        marks = ir.users(kept.last_step)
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
        tables = [each for each in tables if not each.is_same(kept.products)]
        if not tables:
            return None
        axis = int(any(ir.kind(op) == "index_select" for op in reads))
        return cls(tuple(tables), kept, axis)

    def declared_in(self, program: Program) -> LazyTable:
        """The same variables of the scope, for another program."""
        held = ir.variables(program)

        def twin(each: Value) -> Value:
            if each.name in held and held[each.name].dtype == each.dtype:
                return held[each.name]
            return ir.declare_variable(program, each.name, each.shape, each.dtype)

        kept = History(*map(twin, vars(self.history).values()))
        return LazyTable(tuple(map(twin, self.tables)), kept, self.axis)

    def refresh(self, index: Value) -> Value:
        """Store the rows `index`, which must be distinct, as they are now. Returns their weights."""
        current = CurrentRows(self, index)
        for table, values in zip(self.tables, current.take(), strict=True):
            if table.dtype == paddle.bfloat16:
                ir.put_rows(table, index, ir.cast(values, table.dtype))
            else:
                rows.write(table, index, values, self.axis)
        self.history.mark_current(index)
        return current.weights


class CurrentRows:
    """Reads some rows and catches their weights up, without writing any variable."""

    def __init__(self, table: LazyTable, index: Value) -> None:
        dtype = paddle.float64 if table.weights.dtype == paddle.float64 else paddle.float32
        self._law = history.law(table.history.width)
        self._factors = table.history.factors(index, dtype, table.axis)
        self._stored = [ir.cast(rows.read(each, index, table.axis), dtype) for each in table.tables]
        self.weights = self._law.weights(self._stored, self._factors)

    def take(self) -> list[Value]:
        """The weights and the state, all caught up. It uses up the stored rows, so call it once."""
        return [self.weights, *self._law.state(self._stored, self._factors)]
