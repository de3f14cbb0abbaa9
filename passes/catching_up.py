"""Bringing lazily updated tables up to date in the scope."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle

from passes import history, ir, rows
from passes.errors import PassError
from passes.ir import Program, Value
from passes.lazy_table import LazyTable

_BLOCK_ELEMENTS = 1 << 20


def catch_up(program: Program, scope: Any = None) -> list[str]:
    """Bring each table that `lazy_momentum_pass` rewrote, and its velocity, up to date. Returns their names.

    Call it before reading, saving, exporting or overwriting such a table. Training can go on afterwards.
    It works in place, a block of rows at a time. `scope` defaults to the global scope.
    """
    if not ir.is_program(program):
        raise PassError(f"catch_up takes a paddle.static.Program, not {type(program).__name__}")
    scope = paddle.static.global_scope() if scope is None else scope
    variables = {} if ir.is_program_desc(program) else ir.variables(program)
    tables = {name: lazy for name in variables if (lazy := LazyTable.find(variables, name))}
    for name in tables:
        if ir.scope_tensor(scope, name) is None:
            raise PassError(f"{name} is not in this scope; run the startup program first")
    for name, lazy in tables.items():
        if ir.scope_tensor(scope, lazy.history.steps.name) is None:
            start_history(variables, name, scope)
        _refresh_all(variables[name], lazy, scope)
    return list(tables)


def start_history(variables: dict[str, Value], name: str, scope: Any) -> None:
    """Take a table that is already in the scope as current. Running startup again would lose its values."""
    tensor, names = ir.scope_tensor(scope, name), history.variable_names(name)
    if tensor is not None and tensor.shape() == variables[name].shape:
        for field, array in history.fresh_state(variables[names["last_step"]].shape[0]).items():
            scope.var(names[field]).get_tensor().set(array, ir.place_of(tensor))


def _refresh_all(table: Value, lazy: LazyTable, scope: Any) -> None:
    refresh = paddle.pir.Program()
    twin = lazy.declared_in(refresh)
    with ir.appending_to(refresh):
        index = paddle.static.data("catch_up@rows", [-1], "int64")
        weights = twin.refresh(index)
        if not lazy.weights.is_same(table):
            rows.write(
                ir.declare_variable(refresh, table.name, table.shape, table.dtype), index, weights, lazy.axis
            )
        executor = paddle.static.Executor(ir.place_of(ir.scope_tensor(scope, table.name)))
        num_rows, width = table.shape[lazy.axis], table.shape[1 - lazy.axis]
        block = max(_BLOCK_ELEMENTS // width, 1)
        for start in range(0, num_rows, block):
            feed = {index.name: np.arange(start, min(start + block, num_rows), dtype=np.int64)}
            executor.run(refresh, feed=feed, scope=scope)
