"""Keeping the rest of Paddle from seeing a lazy table's stale rows.

From the first lazy pass on, Paddle's executor and its functions for saving and loading come by here. Whatever
would read or overwrite such a table without its history finds it caught up first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from passes import catching_up, history, ir, saving
from passes.errors import PassError
from passes.ir import Operation, Program, Value
from passes.lazy_table import LazyTable

_STARTED, _SURVEY = "_starts_lazy_programs", "_lazy_survey"
_ROW_WRITERS = ("scatter_", "index_put_", "put_along_axis_", "shape", "shape64")


@dataclass(frozen=True)
class _Known:
    """A lazy table, declared in a program of its own that outlives the one that trains it."""

    program: Program
    table: Value
    lazy: LazyTable


# A scope says which of these its variable NAME belongs to, in NAME@lazy.
_known: list[_Known] = []
_numbers: dict[str, int] = {}
_names: set[str] = set()


@dataclass(frozen=True)
class _Survey:
    ops: tuple[int, int]
    names: set[str]  # of the variables that it reads or sets
    careful: set[str]  # the `last_step` of each table that it reads only through its history, or starts
    trained: dict[str, int]  # those of its lazy tables, with their place in `_known`


def watch(program: Program, startup: Program) -> None:
    startup.__dict__[_STARTED] = [
        *(each for each in vars(startup).get(_STARTED, ()) if each is not program),
        program,
    ]
    _install()


@functools.cache
def _install() -> None:
    def reading(own: Callable[..., Any], program: Program, *arguments: Any, **keywords: Any) -> Any:
        given = (each for each in (*arguments, *keywords.values()) if hasattr(each, "find_var"))
        scope = next(given, paddle.static.global_scope())
        catch_up_variables(_enter(program, scope).names, scope)
        return own(program, *arguments, **keywords)

    def or_ours(ours: Callable[..., Any], own: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        program = arguments[0] if isinstance(arguments[0], paddle.pir.Program) else keywords.get("program")
        names = ir.variables(program or paddle.static.default_main_program())
        return (ours if any(name.endswith("@last_step") for name in names) else own)(*arguments, **keywords)

    ir.intercept("_run_pir_impl", _running)
    for name in ("get_pir_parameters", "state_dict", "set_state_dict"):
        ir.intercept(name, reading)
    for ours in (saving.save, saving.load, saving.save_inference_model):
        ir.intercept(f"{ours.__name__}_pir", functools.partial(or_ours, ours))


def _running(own: Callable[..., Any], executor: Any, **call: Any) -> Any:
    program, scope = call["program"] or paddle.static.default_main_program(), call["scope"]
    if not isinstance(program, paddle.pir.Program):
        return own(executor, **call)
    scope = paddle.static.global_scope() if scope is None else scope
    survey = _enter(program, scope)
    names = survey.names & _names
    catch_up_variables(names, scope, unless_among=survey.careful)
    results, given = own(executor, **call), call["fetch_list"]
    for place, fetch in enumerate(given if isinstance(given, list | tuple) else [given]):
        name = fetch.name if getattr(fetch, "persistable", False) and fetch.has_name else fetch
        if isinstance(name, str) and name in names and catch_up_variables([name], scope):
            tensor = ir.scope_tensor(scope, name)
            results[place] = np.array(tensor) if call["return_numpy"] else tensor
    return results


def _enter(program: Program, scope: Any) -> _Survey:
    """Note in the scope which of its variables lag behind."""
    for each in (program, *vars(program).get(_STARTED, ())):
        for name, number in _survey(each).trained.items():
            scope.var(f"{name}@lazy").get_tensor().set(np.array([number]), paddle.CPUPlace())
    return _survey(program)


def catch_up_variables(names: Iterable[str], scope: Any, unless_among: Iterable[str] = ()) -> bool:
    """The lazy tables that these variables belong to, but for those whose history is `unless_among`."""
    notes = (ir.scope_tensor(scope, f"{name}@lazy") for name in names if name in _names)
    found = [_known[number] for number in {np.array(note).item() for note in notes if note is not None}]
    for each in found:
        if each.lazy.history.last_step.name not in unless_among:
            catching_up.refresh_all(each.table, each.lazy, scope)
    return bool(found)


def _survey(program: Program) -> _Survey:
    """Kept until the program changes. A clone inherits it, but not its `id`."""
    ops, survey = (id(program), program.num_ops()), vars(program).get(_SURVEY)
    if survey is None or survey.ops != ops:
        variables, trained = ir.variables(program), dict[str, int]()
        for name, lazy in catching_up.lazy_tables(variables).items():
            tables = {each.name: each for each in (variables[name], *lazy.tables)}
            for table in tables.values():
                if late := _careless_readers(table, lazy.history.last_step):
                    raise PassError(
                        f"{late[0].name()} was added after the lazy pass, and would see rows of {table.name} "
                        "that are out of date; add it before the pass, or in a program of its own"
                    )
            trained |= dict.fromkeys(tables, _number(variables[name], lazy))
        _names.update(trained)
        careful = set(ir.stores(program))
        for name, table in variables.items():
            last_step = variables.get(history.variable_names(name)["last_step"])
            if last_step is not None and not _careless_readers(table, last_step):
                careful.add(last_step.name)
        survey = program.__dict__[_SURVEY] = _Survey(ops, {*variables, *ir.stores(program)}, careful, trained)
    return survey


def _number(table: Value, lazy: LazyTable) -> int:
    values = (table, *lazy.tables, lazy.history.products)
    key = repr([lazy.axis, *((each.name, each.shape, each.dtype) for each in values)])
    if key not in _numbers:
        _numbers[key], program = len(_known), paddle.pir.Program()
        twin = lazy.declared_in(program)
        if table.name != lazy.weights.name:
            ir.declare_variable(program, table.name, table.shape, table.dtype)
        _known.append(_Known(program, ir.variables(program)[table.name], twin))
    return _numbers[key]


def _careless_readers(table: Value, last_step: Value) -> list[Operation]:
    def is_ours(op: Operation) -> bool:
        if ir.kind(op) in ("gather", "index_select"):
            beside = ir.users(op.operand_source(1))
            return any(each.operand_source(0).is_same(last_step) for each in beside)
        return ir.kind(op) in _ROW_WRITERS or op.name().startswith("custom_op.")

    return [op for op in ir.users(table) if not is_ours(op)]
