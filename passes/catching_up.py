"""Bringing lazily updated tables up to date in the scope."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import paddle

from passes import history, ir, rows
from passes.errors import PassError
from passes.history import History
from passes.ir import Program
from passes.lazy_table import LazyTable
from passes.table import Table

_RECORD = "lazy_table"
_BLOCK_ELEMENTS = 1 << 20


def catch_up(program: Program, scope: Any = None) -> list[str]:
    """Bring every lazily updated table of `program`, and its velocity, up to date. Returns their names.

    Call it before reading, saving, exporting or overwriting such a table. Training can go on afterwards.
    It works in place, a block of rows at a time. `scope` defaults to the global scope.
    """
    if not ir.is_program(program):
        raise PassError(f"catch_up takes a paddle.static.Program, not {type(program).__name__}")
    scope = paddle.static.global_scope() if scope is None else scope
    records = _records(program)
    for name in records:
        if ir.scope_tensor(scope, name) is None:
            raise PassError(f"{name} is not in this scope; run the startup program first")
    start_history(program, scope)
    for name, record in records.items():
        _refresh_all(program, scope, name, **record)
    return list(records)


def record(table: Table, lazy: LazyTable) -> None:
    """Note in the program, where a clone keeps it, what `catch_up` needs to know."""
    velocity = None if lazy.velocity is None else lazy.velocity.name
    facts = {"weights": lazy.weights.name, "velocity": velocity, "axis": lazy.axis}
    table.value.get_defining_op().set_str_attr(_RECORD, json.dumps(facts))


def start_history(program: Program, scope: Any) -> None:
    """Give a history to tables that were created before the pass: running startup again would reset them."""
    for name, record in _records(program).items():
        tensor, names = ir.scope_tensor(scope, name), history.variable_names(name)
        shape = ir.variables(program)[name].shape
        if tensor is not None and tensor.shape() == shape and ir.scope_tensor(scope, names["steps"]) is None:
            for field, array in history.fresh_state(shape[record["axis"]]).items():
                scope.var(names[field]).get_tensor().set(array, ir.place_of(tensor))


def _records(program: Program) -> dict[str, dict[str, Any]]:
    if ir.is_program_desc(program):
        return {}
    declarations = {name: value.get_defining_op() for name, value in ir.variables(program).items()}
    return {
        name: json.loads(op.attrs()[_RECORD]) for name, op in declarations.items() if op.has_attr(_RECORD)
    }


def _refresh_all(
    program: Program, scope: Any, name: str, weights: str, velocity: str | None, axis: int
) -> None:
    known, refresh = ir.variables(program), paddle.pir.Program()
    history_names = history.variable_names(name)
    variables = {
        each: ir.declare_variable(refresh, each, known[each].shape, known[each].dtype)
        for each in dict.fromkeys((name, weights, velocity, *history_names.values()))
        if each is not None
    }
    state = History(**{field: variables[each] for field, each in history_names.items()})
    with ir.appending_to(refresh):
        index = paddle.static.data("catch_up@rows", [-1], "int64")
        current = LazyTable(variables[weights], variables.get(velocity or ""), state, axis).refresh(index)
        if weights != name:
            rows.write(variables[name], index, current, axis)
        executor = paddle.static.Executor(ir.place_of(ir.scope_tensor(scope, name)))
        num_rows, width = known[name].shape[axis], known[name].shape[1 - axis]
        block = max(_BLOCK_ELEMENTS // width, 1)
        for start in range(0, num_rows, block):
            feed = {index.name: np.arange(start, min(start + block, num_rows), dtype=np.int64)}
            executor.run(refresh, feed=feed, scope=scope)
