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
    """Bring each lazily updated table of `program`, and its optimizer state, up to date. Returns their names.

    Call it before you read such a table from the scope, or overwrite it there. Training can go on afterwards.
    It works in place, a block of rows at a time. `scope` defaults to the global scope.
    """
    if not ir.is_program(program):
        raise PassError(f"catch_up takes a paddle.static.Program, not {type(program).__name__}")
    scope = paddle.static.global_scope() if scope is None else scope
    variables = {} if ir.is_program_desc(program) else ir.variables(program)
    tables = lazy_tables(variables)
    for name in tables:
        if ir.scope_tensor(scope, name) is None:
            raise PassError(f"{name} is not in this scope; run the startup program first")
    for name, lazy in tables.items():
        refresh_all(variables[name], lazy, scope)
    return list(tables)


def lazy_tables(variables: dict[str, Value]) -> dict[str, LazyTable]:
    return {name: lazy for name in variables if (lazy := LazyTable.find(variables, name))}


def start_history(lazy: LazyTable, scope: Any) -> None:
    """Take a table that is already in the scope as current. Running startup again would lose its values."""
    tensor, kept = ir.scope_tensor(scope, lazy.weights.name), lazy.history
    if tensor is not None and tensor.shape() == lazy.weights.shape:
        for variable in (kept.last_step, kept.steps):
            zeros = np.zeros(variable.shape, ir.dtype_name(variable.dtype))
            scope.var(variable.name).get_tensor().set(zeros, ir.place_of(tensor))
        _clear_ring(lazy, scope)


def refresh_all(table: Value, lazy: LazyTable, scope: Any) -> None:
    """It leaves the ring blank, by which the next call knows that there is nothing to do."""
    ring = ir.scope_tensor(scope, lazy.history.products.name)
    if ring is None:
        return start_history(lazy, scope)
    if history.is_blank(np.array(ring)):
        return None
    refresh = paddle.pir.Program()
    twin = lazy.declared_in(refresh)
    with ir.appending_to(refresh):
        index = paddle.static.data("catch_up@rows", [-1], "int64")
        weights = twin.refresh(index)
        if lazy.weights.name != table.name:
            rows.write(
                ir.declare_variable(refresh, table.name, table.shape, table.dtype), index, weights, lazy.axis
            )
        executor = paddle.static.Executor(ir.place_of(ir.scope_tensor(scope, table.name)))
        num_rows, width = table.shape[lazy.axis], table.shape[1 - lazy.axis]
        block = max(_BLOCK_ELEMENTS // width, 1)
        for start in range(0, num_rows, block):
            feed = {index.name: np.arange(start, min(start + block, num_rows), dtype=np.int64)}
            executor.run(refresh, feed=feed, scope=scope)
    return _clear_ring(lazy, scope)


def _clear_ring(lazy: LazyTable, scope: Any) -> None:
    ring, place = lazy.history.products, ir.place_of(ir.scope_tensor(scope, lazy.weights.name))
    scope.var(ring.name).get_tensor().set(np.tile(history.identity(ring.shape[1]), (ring.shape[0], 1)), place)
