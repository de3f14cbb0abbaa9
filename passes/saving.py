"""Saving, loading and exporting a program with lazily updated tables, as if no pass had run."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import paddle

from passes import history, ir, rerouting
from passes.catching_up import catch_up
from passes.errors import PassError
from passes.ir import Program, Value
from passes.row_update import DROPPED

PathName = str | os.PathLike[str]


def save(program: Program, model_path: PathName, protocol: int = 4, **configs: Any) -> None:
    """`paddle.static.save` with current tables. It loads into the plain or the rewritten program."""
    catch_up(program)
    scope, dropped = paddle.static.global_scope(), vars(program).get(DROPPED, {})
    absent = [name for name in dropped if ir.scope_tensor(scope, name) is None]
    with ir.static_mode():
        if ir.is_program_desc(program):
            return paddle.static.save(program, os.fspath(model_path), protocol, **configs)
        whole = ir.clone(program)[0]
        for name, (shape, dtype) in dropped.items():
            ir.declare_variable(whole, name, shape, dtype)
            if name in absent:
                scope.var(name).get_tensor().set(np.zeros(shape, ir.dtype_name(dtype)), paddle.CPUPlace())
        try:
            return ir.paddles_own("save_pir")(whole, os.fspath(model_path), protocol, **configs)
        finally:
            scope.erase(absent)


def load(program: Program, model_path: PathName, executor: Any = None, var_list: Any = None) -> None:
    """`paddle.static.load`, of what either the plain or the rewritten program saved."""
    path = os.fspath(model_path)
    with ir.static_mode():
        if ir.is_program_desc(program):
            return paddle.static.load(program, path, executor, var_list)
        if var_list is not None:
            raise PassError(
                "Paddle 3 ignores var_list; use paddle.static.set_program_state for some variables"
            )
        state, variables = paddle.static.load_program_state(path), ir.variables(program)
        wanted = set(variables)
        for table in {name.removesuffix("@products") for name in (*state, *variables) if "@products" in name}:
            names = history.variable_names(table)
            ring = state.get(names["products"])
            if ring is None or history.is_blank(ring):
                wanted -= set(names.values())
            elif table in variables and getattr(variables.get(names["products"]), "shape", 0) != [
                *ring.shape
            ]:
                raise PassError(
                    f"{path} holds rows of {table} that are out of date: load it into the program that saved "
                    "it, and save that with passes.save"
                )
        if missing := sorted(wanted - set(state)):
            raise PassError(f"{path} does not hold {', '.join(missing)}")
        catch_up(program)
        paddle.static.set_program_state(program, {name: state[name] for name in wanted})
    catch_up(program)
    return None


def save_inference_model(
    path_prefix: PathName, feed_vars: Any, fetch_vars: Any, executor: Any, **kwargs: Any
) -> None:
    """`paddle.static.save_inference_model` with plain lookups in tables that are up to date."""
    with ir.static_mode():
        program, path = (
            kwargs.pop("program", None) or paddle.static.default_main_program(),
            os.fspath(path_prefix),
        )
        if ir.is_program_desc(program):
            paddle.static.save_inference_model(
                path, feed_vars, fetch_vars, executor, program=program, **kwargs
            )
            return
        catch_up(program)
        plain, twins = ir.clone(program)
        feeds, fetches = (
            [twins.look_up(value) for value in (given if isinstance(given, list) else [given])]
            for given in (feed_vars, fetch_vars)
        )
        rerouting.restore(plain)
        _refuse_history(fetches)
        ir.paddles_own("save_inference_model_pir")(path, feeds, fetches, executor, program=plain, **kwargs)


def _refuse_history(fetches: list[Value]) -> None:
    seen, pending = set(), list(fetches)
    while pending:
        op = pending.pop().get_defining_op()
        if op.name() in ir.VARIABLES and op.result(0).name.endswith("@last_step"):
            raise PassError(
                f"the model would need {op.result(0).name}: export from a program built without the passes"
            )
        if op.id() not in seen:
            seen.add(op.id())
            pending += [value for value in op.operands_source() if value.initialized()]
